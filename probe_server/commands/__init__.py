"""The `probe` and `probe-server` commands."""
