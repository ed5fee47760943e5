"""Messages to a prompt: content parts, media, the chat template, and one processor a family."""
