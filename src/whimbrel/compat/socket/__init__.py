"""PenguinVL's socket protocol, and a client for it."""
