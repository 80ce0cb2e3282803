"""The `twinserve` command and the local launcher."""
