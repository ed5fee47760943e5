"""The library's `LLM`, and batches of requests in files."""
