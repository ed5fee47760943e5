"""The plain data that crosses packages, content hashing, settings and errors."""
