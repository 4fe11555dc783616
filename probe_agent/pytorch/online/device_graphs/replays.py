"""Wraps the capture, the updates and the replays of device graphs, and samples the replays."""
