"""The server's process: its start, its shared parts, its monitoring and its exit."""
