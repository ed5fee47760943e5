"""Speech to text with Whisper: the loop over a recording's windows, which knows no protocol."""
