"""The processes that replay calls, on this host or on Ray, and the pool that feeds them."""
