"""The jobs that a server holds: their ranks, their commits and their pages."""
