"""The HTTP server: each protocol is a parser and a renderer over `serving`."""
