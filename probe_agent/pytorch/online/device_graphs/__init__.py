"""Checks the replays of device graphs against the calls that were captured in them."""
