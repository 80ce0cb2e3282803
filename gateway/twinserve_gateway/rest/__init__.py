"""The REST front: OpenAI's API on top of the core."""
