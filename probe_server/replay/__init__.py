"""Turns a call into replays, which can run again in float64. `templates` is the way in."""
