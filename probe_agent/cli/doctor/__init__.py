"""`probe-agent doctor`: the command, what its run records, its answer, and its report file."""

from probe_agent.cli.doctor.command import main

__all__ = ["main"]
