"""Fuzzes the call decoder and the spool reader. docs/security.md says how to run it."""
