"""From what a client sent to pixels and samples: sources, decoders, and the cache of processed items."""
