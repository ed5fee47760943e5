"""The `whimbrel` program: one file a command."""
