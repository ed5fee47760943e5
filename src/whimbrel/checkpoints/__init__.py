"""Find a model's files, and read its config, weights and adapters."""
