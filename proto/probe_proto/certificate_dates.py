"""The dates in certificates and revocation lists, under any release of `cryptography`."""

from datetime import timezone
from typing import Any


def date_of(holder: object, name: str) -> Any:
    """Return the attribute `name`, such as `not_valid_after`, in UTC. It may be None."""
    if hasattr(holder, f"{name}_utc"):
        return getattr(holder, f"{name}_utc")
    naive = getattr(holder, name)  # Before release 42.
    return naive and naive.replace(tzinfo=timezone.utc)
