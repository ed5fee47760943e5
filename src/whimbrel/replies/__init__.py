"""Tokens to text: the detokenizer, stop strings, reasoning and tool calls."""
