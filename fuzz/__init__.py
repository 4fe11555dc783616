"""Fuzzes what reads calls, spools and connections. docs/security.md says how to run it."""
