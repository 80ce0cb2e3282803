"""Text to token ids and back, with no torch and none of a checkpoint's own code."""
