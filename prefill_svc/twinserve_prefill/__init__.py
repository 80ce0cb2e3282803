"""The prefill tier: computes prompts in chunks and hands their cache to decode."""
