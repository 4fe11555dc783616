"""From a verdict to a fix: what is wrong with a call, where, and how to show it again."""
