"""Version 1 of the public API (inference) and of the calls between tiers (worker)."""
