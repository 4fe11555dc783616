"""Writes msprobe's dumps. Nothing here knows a framework: an adapter describes the calls."""
