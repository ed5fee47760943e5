"""The HTTP door: OpenAI's routes and the server's own."""
