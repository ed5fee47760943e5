"""What the engine keeps between steps: KV blocks, and what the towers put out."""
