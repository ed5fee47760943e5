"""One file or folder a family."""
