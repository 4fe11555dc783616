"""`crl.pem`. gRPC for Python cannot be given a revocation list, so each side applies it itself."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from probe_proto.errors import CertificateError
from probe_proto.files import read_pem


def date_of(holder: object, name: str) -> Any:
    """Return the attribute `name`, such as `not_valid_after`, in UTC. It may be None."""
    if hasattr(holder, f"{name}_utc"):
        return getattr(holder, f"{name}_utc")
    naive = getattr(holder, name)  # Before release 42.
    return naive and naive.replace(tzinfo=timezone.utc)


_BLOCK = re.compile(rb"-----BEGIN X509 CRL-----[^-]*-----END X509 CRL-----")


class Revocations:
    """The lists in a file, which need not exist. One of `issuers` must have signed each."""

    def __init__(self, path: Path, issuers: Sequence[x509.Certificate]) -> None:
        self._path = path
        self._issuers = issuers
        self._read: tuple[int, int] | None = None
        self._dates: dict[tuple[x509.Name, int], str] = {}
        self.refresh()

    def __bool__(self) -> bool:
        return bool(self._dates)

    def revoked(self, chain: Iterable[x509.Certificate]) -> str | None:
        """Return the day on which one of `chain` was revoked, if one was."""
        dates = (self._dates.get((item.issuer, item.serial_number)) for item in chain)
        return next(filter(None, dates), None)

    def refresh(self) -> None:
        """Read the file if it has changed. A bad one raises once, and leaves the old in force."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return
        if self._read != (version := (status.st_mtime_ns, status.st_size)):
            self._read = version
            self._dates = {
                (issued.issuer, entry.serial_number): f"{date_of(entry, 'revocation_date'):%F}"
                for issued in self._lists()
                for entry in issued
            }

    def _lists(self) -> list[x509.CertificateRevocationList]:
        path, blocks = self._path, _BLOCK.findall(read_pem(self._path))
        try:
            lists = [x509.load_pem_x509_crl(block) for block in blocks or [b""]]
        except (ValueError, x509.InvalidVersion):
            raise CertificateError(
                f"{path} is not a readable PEM revocation list; get it again from its authority, "
                "or convert DER with `openssl crl -inform DER`"
            ) from None
        for issued in lists:
            if not any(_signed(issued, issuer) for issuer in self._issuers):
                raise CertificateError(
                    f"{path} was not signed by {path.with_name('ca.crt')}; add its issuer's "
                    "certificate to ca.crt, or remove the list"
                )
            if (due := date_of(issued, "next_update")) and due < datetime.now(timezone.utc):
                raise CertificateError(
                    f"{path} expired on {due:%F}, and may lack later revocations; get a new one "
                    "from its authority"
                )
        return lists


def _signed(issued: x509.CertificateRevocationList, issuer: x509.Certificate) -> bool:
    key: Any = issuer.public_key()
    try:
        return issued.issuer == issuer.subject and issued.is_signature_valid(key)
    except (TypeError, UnsupportedAlgorithm, ValueError):
        return False
