"""The maths: one file a family, the blocks they share, and the loader."""
