"""The plain data that crosses rooms, content hashing, the family registry, settings and errors."""
