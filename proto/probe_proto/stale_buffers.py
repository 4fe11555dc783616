"""The call that tells of a tensor which a device graph still uses, and the job no longer does.

Its arguments are one of the two kinds, and a description for the user.
"""

STALE_BUFFER = "graph.stale_buffer"
FREED, REPLACED = "freed", "replaced"
