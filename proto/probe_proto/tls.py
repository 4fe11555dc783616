"""Certificates, keys and revocation lists, checked before gRPC sees them.

gRPC reports an expired certificate much like a dead server, and a wrong key like a port in use.
"""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from probe_proto.errors import CertificateError
from probe_proto.files import CERTAIN, read_pem, read_text
from probe_proto.tls_folder import REMEDY, RENEW, Side, require_files

PASSWORD_VARIABLE = "PROBE_KEY_PASSWORD"
_PURPOSES = {"client": ExtendedKeyUsageOID.CLIENT_AUTH, "server": ExtendedKeyUsageOID.SERVER_AUTH}
_CURVES = {f"secp{bits}r1": f"P-{bits}" for bits in (224, 256, 384, 521)}
_CRL = re.compile(rb"-----BEGIN X509 CRL-----[^-]*-----END X509 CRL-----")


class Revocations:
    """The lists in `crl.pem`, which need not exist. One of `issuers` must have signed each.

    gRPC for Python cannot be given a revocation list, so each side applies it itself.
    """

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
                (issued.issuer, entry.serial_number): f"{_date_of(entry, 'revocation_date'):%F}"
                for issued in self._lists()
                for entry in issued
            }

    def _lists(self) -> list[x509.CertificateRevocationList]:
        path, blocks = self._path, _CRL.findall(read_pem(self._path))
        try:
            lists = [x509.load_pem_x509_crl(block) for block in blocks or [b""]]
        except (ValueError, x509.InvalidVersion):
            raise CertificateError(
                f"{path} is not a readable PEM revocation list; get it again from its authority, "
                "or convert DER with `openssl crl -inform DER`"
            ) from None
        for issued in lists:
            if not any(_signed_list(issued, issuer) for issuer in self._issuers):
                raise CertificateError(
                    f"{path} was not signed by {path.with_name('ca.crt')}; add its issuer's "
                    "certificate to ca.crt, or remove the list"
                )
            if (due := _date_of(issued, "next_update")) and due < datetime.now(timezone.utc):
                raise CertificateError(
                    f"{path} expired on {due:%F}, and may lack later revocations; get a new one "
                    "from its authority"
                )
        return lists


@dataclass(frozen=True)
class Credentials:
    """One side's files, as clean PEM."""

    authorities: bytes
    chain: bytes
    key: bytes = field(repr=False)
    revocations: Revocations = field(compare=False)


def load(folder: Path, side: Side) -> Credentials:
    """Read `side`'s files and check dates, chain, purpose and keys. Errors name the file."""
    require_files(folder, side)
    authority_path, chain_path = folder / "ca.crt", folder / f"{side}.crt"
    with warnings.catch_warnings():  # The library's remarks on old certificates are not the job's.
        warnings.simplefilter("ignore")
        authorities, chain = _certificates(authority_path), _certificates(chain_path)
        for certificate in chain:
            _check_dates(certificate, chain_path)
        # msprobe's are self-signed, and then only the other side's ca.crt need hold them.
        if not _signed(chain[0], chain[0]):
            authority = _find_authority(chain, authorities, chain_path)
            _check_dates(authority, authority_path)
            _check_key_type(authority, authority_path, authority=True)
        for link in chain:
            _check_key_type(link, chain_path, authority=link is not chain[0])
        _check_purpose(chain[0], side, chain_path)
        key = _private_key(folder / f"{side}.key", chain[0], chain_path)
        revocations = Revocations(folder / "crl.pem", [*authorities, *chain[1:]])
        if when := revocations.revoked(chain):
            raise CertificateError(f"{chain_path} was revoked on {when}, says crl.pem; {RENEW}")
    return Credentials(_pem(authorities), _pem(chain), key, revocations)


def _pem(certificates: Sequence[x509.Certificate]) -> bytes:
    return b"".join(item.public_bytes(serialization.Encoding.PEM) for item in certificates)


def _certificates(path: Path) -> list[x509.Certificate]:
    pem = read_pem(path)
    try:
        return x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        raise CertificateError(f"{path} is not a readable PEM certificate; {REMEDY}") from None


def _check_dates(certificate: x509.Certificate, path: Path) -> None:
    first, last = (_date_of(certificate, f"not_valid_{end}") for end in ("before", "after"))
    now = datetime.now(timezone.utc)
    if now > last:
        raise CertificateError(f"{path} expired on {last:%Y-%m-%d %H:%M} UTC; {REMEDY}")
    if now < first:
        raise CertificateError(
            f"{path} is not valid until {first:%Y-%m-%d %H:%M} UTC; check this machine's clock"
        )


def _find_authority(
    chain: Sequence[x509.Certificate], authorities: Sequence[x509.Certificate], path: Path
) -> x509.Certificate:
    """Follow `chain` up to the certificate in ca.crt that vouches for it."""
    for link, parent in zip(chain, [*chain[1:], None], strict=True):
        signers = [item for item in authorities if item == link or _signed(link, item)]
        if signers:  # A renewed authority may stand beside its expired self.
            return max(signers, key=lambda item: _date_of(item, "not_valid_after"))
        if parent is None or not _signed(link, parent):
            break
    raise CertificateError(f"{path} was not issued by {path.with_name('ca.crt')}; {REMEDY}")


def _signed(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, TypeError, UnsupportedAlgorithm, ValueError):
        return False
    return True


def _signed_list(issued: x509.CertificateRevocationList, issuer: x509.Certificate) -> bool:
    key: Any = issuer.public_key()
    try:
        return issued.issuer == issuer.subject and issued.is_signature_valid(key)
    except (TypeError, UnsupportedAlgorithm, ValueError):
        return False


def _date_of(holder: object, name: str) -> Any:
    """Return the attribute `name`, such as `not_valid_after`, in UTC. It may be None."""
    if hasattr(holder, f"{name}_utc"):
        return getattr(holder, f"{name}_utc")
    naive = getattr(holder, name)  # Before release 42.
    return naive and naive.replace(tzinfo=timezone.utc)


def unusable_key(certificate: x509.Certificate, authority: bool = False) -> str | None:
    """Return what is wrong with a key that gRPC would fail on without saying why.

    It takes more kinds of key in an authority than in a handshake.
    """
    try:
        key = certificate.public_key()
    except (UnsupportedAlgorithm, ValueError):  # Such as SM2.
        kind = "an unknown kind"
    else:
        if isinstance(key, rsa.RSAPublicKey):
            return None
        if isinstance(key, ec.EllipticCurvePublicKey):
            kind = _CURVES.get(key.curve.name, key.curve.name)
        else:
            kind = type(key).__name__.strip("_").removesuffix("PublicKey")
        if kind in ("P-256", "P-384") or (authority and kind in ("P-224", "P-521", "Ed25519")):
            return None
    return (
        f"has a key that gRPC cannot use ({kind}); ask its authority for one with an RSA, P-256 "
        f"or P-384 key, or {REMEDY}"
    )


def _check_key_type(certificate: x509.Certificate, path: Path, authority: bool) -> None:
    if problem := unusable_key(certificate, authority):
        raise CertificateError(f"{path} {problem}")


def _check_purpose(certificate: x509.Certificate, side: Side, path: Path) -> None:
    try:
        purposes = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    except x509.ExtensionNotFound:
        return
    if _PURPOSES[side] not in purposes:
        raise CertificateError(f"{path} was not issued for use by a {side}; {REMEDY}")


def _password(key: Path) -> bytes:
    if file := os.environ.get(f"{PASSWORD_VARIABLE}_FILE"):
        password = read_text(Path(file), CERTAIN).rstrip("\r\n")
    else:
        password = os.environ.get(PASSWORD_VARIABLE, "")
    if not password:
        raise CertificateError(
            f"{key} is encrypted; put its password in {PASSWORD_VARIABLE}, or in a file whose "
            f"absolute path is in {PASSWORD_VARIABLE}_FILE"
        )
    return os.fsencode(password)


def _private_key(path: Path, certificate: x509.Certificate, certificate_path: Path) -> bytes:
    pem = read_pem(path)
    password = _password(path) if b"ENCRYPTED" in pem else None
    try:
        key = serialization.load_pem_private_key(pem, password)
    except (TypeError, UnsupportedAlgorithm, ValueError):
        if password:
            raise CertificateError(
                f"the password does not open {path}; correct it, or decrypt the key with "
                f"`openssl pkey -in {path.name} -out NEW`"
            ) from None
        raise CertificateError(f"{path} is not a readable PEM private key; {REMEDY}") from None
    public = (serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    if key.public_key().public_bytes(*public) != certificate.public_key().public_bytes(*public):
        raise CertificateError(f"{path} is not the key of {certificate_path}; {REMEDY}")
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
