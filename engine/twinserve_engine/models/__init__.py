"""Model families, each a stack of shared blocks, and the loading of their weights."""
