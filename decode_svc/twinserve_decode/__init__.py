"""The decode tier: produces every output token, in continuous batches."""
