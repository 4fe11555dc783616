"""`probe-agent doctor`: the command, its exercises and their process, and its report."""

from probe_agent.cli.doctor.command import main

__all__ = ["main"]
