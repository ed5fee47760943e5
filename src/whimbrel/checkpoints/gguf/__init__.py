"""GGUF as a source of checkpoints: a config, a tokenizer, and tensors under Hugging Face's names."""
