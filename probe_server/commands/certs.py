"""`probe certs`: a private authority, and one certificate from it for each side."""

import ipaddress
import os
import uuid
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from probe_proto.address import is_ip_address, parse_host
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_server.commands.preflight import writable_folder

_LIFETIME = timedelta(days=730)
_CLOCK_SKEW = timedelta(days=1)
_LOCAL = ("localhost", "127.0.0.1", "::1")


def run(name: str, hosts: Sequence[str]) -> Exit:
    hosts = [parse_host(host, "--host") for host in hosts]
    folder = writable_folder(name, "DIR")
    write(folder, hosts)
    print(
        f"Wrote certificates to {folder}, valid for {_LIFETIME.days} days and for "
        f"{', '.join(dict.fromkeys([*hosts, *_LOCAL]))}.\n"
        "The server needs ca.crt, server.crt and server.key. "
        "Each training machine needs ca.crt, client.crt and client.key."
    )
    return Exit.NO_FAULT


def write(folder: Path, hosts: Sequence[str] = (), since: datetime | None = None) -> None:
    """Write the five files. The authority's key is not kept, so it can sign nothing else."""
    since = since or datetime.now(timezone.utc) - _CLOCK_SKEW
    authority_key = ec.generate_private_key(ec.SECP256R1())
    authority_name = _name(f"npu-probe authority {uuid.uuid4().hex[:8]}")

    def issue(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            authority_name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            since,
            since + _CLOCK_SKEW + _LIFETIME,
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        )
        for extension in (*identifiers, *extensions):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    is_authority = x509.BasicConstraints(ca=True, path_length=0)
    files = {"ca.crt": issue(authority_name, authority_key, is_authority, signs_certificates)}
    names = x509.SubjectAlternativeName(map(_general_name, dict.fromkeys([*_LOCAL, *hosts])))
    sides: dict[str, list[x509.ExtensionType]] = {
        "server": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), names],
        "client": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])],
    }
    for side, extensions in sides.items():
        key = ec.generate_private_key(ec.SECP256R1())
        no_authority = x509.BasicConstraints(ca=False, path_length=None)
        files[f"{side}.crt"] = issue(_name(f"npu-probe {side}"), key, no_authority, *extensions)
        files[f"{side}.key"] = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    if existing := [name for name in files if os.path.lexists(folder / name)]:
        raise UsageError(
            f"{folder / existing[0]} exists, and replacing it would lock out those who use it; "
            "choose another folder, or delete the old set"
        )
    for name, content in files.items():
        mode = 0o600 if name.endswith(".key") else 0o644
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(host: str) -> x509.GeneralName:
    return x509.IPAddress(ipaddress.ip_address(host)) if is_ip_address(host) else x509.DNSName(host)
