"""What both tiers run on: models, caches, transports and the step loop."""
