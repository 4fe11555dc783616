"""Measures an output against its reference, and decides."""
