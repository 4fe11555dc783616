"""The test of a fleet: the same work on every device, compared bit by bit."""
