"""The CPU back end, in Numba."""
