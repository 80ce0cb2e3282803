"""A regular package, which an installed one of the same name cannot shadow."""
