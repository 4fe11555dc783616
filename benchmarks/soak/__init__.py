"""Long runs of real jobs against real servers on loopback. docs/delivery.md has the figures."""
