"""The `probe-agent` command, and what it starts in each process of a job."""
