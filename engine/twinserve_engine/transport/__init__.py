"""Ways to hand a cache from the prefill tier to the decode tier."""
