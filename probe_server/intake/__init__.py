"""Takes calls in from agents, and has worker processes judge them."""
