"""Long runs of real jobs against real servers on loopback. docs/measurements.md has the figures."""
