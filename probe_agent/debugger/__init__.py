"""msprobe's `PrecisionDebugger` and `seed_all`, as far as they need no framework."""
