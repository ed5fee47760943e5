"""Tensor parallelism: the ranks that share one model."""
