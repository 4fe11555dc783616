"""Writes verdicts down: the CSVs, summary.json and what the terminal shows."""
