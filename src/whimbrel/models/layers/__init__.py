"""What families are made of, and the builder that makes it from a checkpoint."""
