"""Our online check of one step beside that of msprobe."""
