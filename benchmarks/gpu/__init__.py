"""The benchmarks that `make gpu-check` runs."""
