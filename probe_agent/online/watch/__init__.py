"""The watch on every step's numbers, with no framework."""
