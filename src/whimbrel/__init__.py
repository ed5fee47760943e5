"""Whimbrel: an engine and server for open multimodal models. Same request, same bits."""
