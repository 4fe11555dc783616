"""What the tests and the benchmarks share. It holds no test, and imports none."""
