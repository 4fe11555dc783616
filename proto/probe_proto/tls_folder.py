"""Which files a TLS folder holds. Apart from their checks, so the job loads no cryptography."""

from pathlib import Path
from typing import Literal

from probe_proto.errors import UsageError

Side = Literal["client", "server"]
REMEDY = "make a new set with `probe certs DIR` and give both sides their files from it"
RENEW = f"ask its authority for a new one, or {REMEDY}"


def require_files(folder: Path, side: Side) -> None:
    """Raise UsageError unless `folder` has the three files that `side` needs."""
    if not folder.is_dir():
        raise UsageError(f"the TLS folder {folder} does not exist; make it with `probe certs`")
    for name in ("ca.crt", f"{side}.crt", f"{side}.key"):
        if not (folder / name).is_file():
            other = "server" if side == "client" else "client"
            remedy = REMEDY
            if name == "ca.crt":
                remedy += f", or if {other}.crt is self-signed, copy it to ca.crt"
            raise UsageError(
                f"{folder / name} is missing: the {side} needs ca.crt, {side}.crt and {side}.key, "
                f"since both sides verify each other; {remedy}"
            )
