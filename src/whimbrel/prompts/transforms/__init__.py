"""The arithmetic that processors share: resizing, tiling, normalizing and mel spectrograms."""
