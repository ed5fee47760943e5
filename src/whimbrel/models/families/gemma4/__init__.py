"""Gemma 4: the decoder, and its towers for vision and audio."""
