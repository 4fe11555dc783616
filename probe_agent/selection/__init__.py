"""Which calls are taken: the steps and names that the user chose, and sampling under a budget."""
