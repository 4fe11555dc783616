"""What every task needs inside a job's process, under any framework."""
