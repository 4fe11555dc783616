"""Finds out why a connection fails, for which gRPC always says `UNAVAILABLE`."""

import os
import socket
import ssl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509.oid import NameOID

from probe_agent.sidecar.progress import Diagnosis
from probe_proto import tls
from probe_proto.address import Address
from probe_proto.errors import UsageError
from probe_proto.host import nameless_file
from probe_proto.tls import Credentials, unusable_key
from probe_proto.tls_folder import REMEDY

TIMEOUT_SECONDS = 3.0
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and an address that do not match.


class Distrusted(Exception):
    """A server's certificate that ca.crt vouches for, and that is refused all the same."""


@contextmanager
def connect(
    server: Address, credentials: Credentials | None, check_name: bool = False
) -> Iterator[ssl.SSLSocket]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = check_name
    context.set_alpn_protocols(["h2"])
    if credentials:
        # As gRPC does, trust an issuing authority without its root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=credentials.authorities.decode())
        _load_own(context, credentials)
    with (
        socket.create_connection((server.host, server.port), TIMEOUT_SECONDS) as plain,
        context.wrap_socket(plain, server_hostname=server.host) as secure,
    ):
        yield secure


def trusted_name(secure: ssl.SSLSocket, server: Address, credentials: Credentials) -> str | None:
    """Return the name to expect of a certificate without alternative names, else None.

    Raises Distrusted. Such a certificate must be for the host, or be in ca.crt itself: any other
    could as well be a client's.
    """
    with warnings.catch_warnings():  # The library's remarks on old certificates are not the job's.
        warnings.simplefilter("ignore")
        certificate = x509.load_der_x509_certificate(secure.getpeercert(binary_form=True) or b"")
        if when := credentials.revocations.revoked([certificate]):
            raise Distrusted(
                f"the certificate of {server} was revoked on {when}, says crl.pem; give the server "
                "a new one"
            )
        if problem := unusable_key(certificate):
            raise Distrusted(f"the certificate of {server} {problem}")
        if any(isinstance(e.value, x509.SubjectAlternativeName) for e in certificate.extensions):
            return None
        names = [
            str(n.value) for n in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        ]
    pinned = certificate.public_bytes(serialization.Encoding.PEM) in credentials.authorities
    if names and (pinned or names[0] == server.host):
        return names[0]
    pin = "append the server's server.crt to ca.crt here, or " if names else ""
    raise Distrusted(
        f"the certificate of {server} does not name that host; {pin}make a new set with "
        f"`probe certs DIR --host {server.host}`"
    )


def _load_own(context: ssl.SSLContext, credentials: Credentials) -> None:
    """Load our key. `ssl` reads only files, so it gets one whose password nothing else knows."""
    password = os.urandom(32).hex().encode()
    locked = serialization.load_pem_private_key(credentials.key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with open(nameless_file(), "wb") as file:
        file.write(locked + credentials.chain)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=password)


def diagnose(server: Address, credentials: Credentials | None, folder: str) -> Diagnosis:
    """Return why the server cannot be reached. `folder` is the TLS folder, for the message."""
    try:
        socket.create_connection((server.host, server.port), TIMEOUT_SECONDS).close()
    except socket.gaierror:
        return Diagnosis(f"the host {server.host} is unknown; check the server's name", False)
    except OSError as error:
        return Diagnosis(
            f"no server answers at {server} ({error.strerror or 'timed out'}); start probe-server "
            "there, or check the address, the port and the firewall",
            False,
        )
    return _shake_hands(server, credentials, folder)


def _shake_hands(server: Address, credentials: Credentials | None, folder: str) -> Diagnosis:
    silent = Diagnosis(f"{server} does not answer as probe-server; check that it is running", False)
    shaken = False
    try:
        with connect(server, credentials) as secure:
            name = credentials and trusted_name(secure, server, credentials)
        with connect(server, credentials, check_name=not name) as secure:
            shaken = True
            if secure.recv(1):  # An HTTP/2 server speaks first, if it accepts us.
                return silent
    except Distrusted as error:
        return Diagnosis(str(error), True)
    except ssl.SSLCertVerificationError as error:
        return Diagnosis(_why_unverified(error, server, folder if credentials else ""), True)
    except TimeoutError:
        return silent
    except OSError as error:
        if not shaken and "ALERT" not in str(error):
            if credentials is None:
                return silent
            return Diagnosis(
                f"{server} does not speak TLS; start probe-server with --tls-path, or check the "
                "port",
                "WRONG_VERSION_NUMBER" in str(error),
            )
    return Diagnosis(_why_refused(server, folder), True)


def _why_unverified(error: ssl.SSLCertVerificationError, server: Address, folder: str) -> str:
    if not folder:
        return f"the server at {server} uses TLS; give the agent a TLS folder"
    if error.verify_code in _WRONG_NAME:
        return (
            f"the certificate of {server} is not for {server.host}; use a name that it has, "
            f"or make a new set with `probe certs DIR --host {server.host}`"
        )
    return (
        f"{folder}/ca.crt does not accept the certificate of {server} "
        f"({error.verify_message}); {REMEDY}"
    )


def _why_refused(server: Address, folder: str) -> str:
    try:
        tls.load(Path(folder), "client")  # It may have expired since the job began.
    except UsageError as error:
        return f"the server at {server} refuses this rank: {error}"
    return (
        f"the server at {server} refuses the certificate {folder}/client.crt, probably because "
        f"the server's ca.crt did not issue it; {REMEDY}"
    )
