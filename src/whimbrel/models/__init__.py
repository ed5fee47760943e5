"""The maths: the families, the layers that they share, and the loader."""
