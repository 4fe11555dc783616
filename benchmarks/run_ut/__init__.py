"""`probe run-ut` on dumps made by msprobe, and beside its own checker. See docs/measurements.md."""
