"""The doors: the offline LLM and the HTTP routes."""
