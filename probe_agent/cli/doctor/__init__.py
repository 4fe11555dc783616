"""`probe-agent doctor`: the command, its exercises and their process, and its report."""
