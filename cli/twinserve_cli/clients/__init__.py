"""Commands that are clients of a running server, ours or any with OpenAI's API."""
