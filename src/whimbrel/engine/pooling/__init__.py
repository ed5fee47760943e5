"""Engines that make one vector, or one score, of each text: for encoders, and for decoders."""
