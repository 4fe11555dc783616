"""The process beside each rank that carries its calls to the server."""
