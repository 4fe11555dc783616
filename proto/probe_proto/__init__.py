"""What the agent and the server agree on. Internal: programs use `probe_agent` instead."""
