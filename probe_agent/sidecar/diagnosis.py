"""Why a connection fails. gRPC says `UNAVAILABLE` for every cause, so this asks the server anew."""

import socket
import ssl
from typing import NamedTuple

from probe_proto.address import Address
from probe_proto.tls import Credentials
from probe_proto.tls_folder import REMEDY

_TIMEOUT_SECONDS = 3.0
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and an address that do not match.


class Diagnosis(NamedTuple):
    text: str
    certain: bool  # True if waiting cannot help.


def diagnose(server: Address, credentials: Credentials | None, folder: str) -> Diagnosis:
    """`folder` is the TLS folder, for the message."""
    try:
        connection = socket.create_connection((server.host, server.port), _TIMEOUT_SECONDS)
    except socket.gaierror:
        return Diagnosis(f"the host {server.host} is unknown; check the server's name", False)
    except OSError as error:
        return Diagnosis(
            f"no server answers at {server} ({error.strerror or 'timed out'}); start probe-server "
            "there, or check the address, the port and the firewall",
            False,
        )
    with connection:
        return _shake_hands(connection, server, credentials, folder)


def _shake_hands(
    connection: socket.socket, server: Address, credentials: Credentials | None, folder: str
) -> Diagnosis:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credentials:
        context.load_verify_locations(cadata=credentials.authorities.decode())
        context.load_cert_chain(f"{folder}/client.crt", f"{folder}/client.key")
    silent = Diagnosis(f"{server} does not answer as probe-server; check that it is running", False)
    shaken = False
    try:
        with context.wrap_socket(connection, server_hostname=server.host) as secure:
            shaken = True
            if secure.recv(1):  # An HTTP/2 server speaks first, if it accepts us.
                return silent
    except ssl.SSLCertVerificationError as error:
        if credentials is None:
            return Diagnosis(f"the server at {server} uses TLS; give the agent a TLS folder", True)
        if error.verify_code in _WRONG_NAME:
            return Diagnosis(
                f"the certificate of {server} is not for {server.host}; use a name that it has, "
                f"or make a new set with `probe certs DIR --host {server.host}`",
                True,
            )
        return Diagnosis(
            f"{folder}/ca.crt does not accept the certificate of {server} "
            f"({error.verify_message}); {REMEDY}",
            True,
        )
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
    return Diagnosis(
        f"the server at {server} refuses the certificate {folder}/client.crt, probably because "
        f"the server's ca.crt did not issue it; {REMEDY}",
        True,
    )
