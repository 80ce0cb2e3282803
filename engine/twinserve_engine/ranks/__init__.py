"""A worker as a group of ranks: how they divide a model, and how rank 0 leads them."""
