"""The ops on an NVIDIA GPU: Triton kernels, cuBLAS and CUDA graphs. Only `driver` does without torch."""
