"""Why a connection fails. gRPC says `UNAVAILABLE` for every cause, so this asks the server anew."""

import socket
import ssl
from pathlib import Path

from probe_agent.sidecar import handshake
from probe_agent.sidecar.progress import Diagnosis
from probe_proto import tls
from probe_proto.address import Address
from probe_proto.errors import UsageError
from probe_proto.tls import Credentials
from probe_proto.tls_folder import REMEDY

__all__ = ["Diagnosis", "diagnose"]

_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and an address that do not match.


def diagnose(server: Address, credentials: Credentials | None, folder: str) -> Diagnosis:
    """`folder` is the TLS folder, for the message."""
    try:
        socket.create_connection((server.host, server.port), handshake.TIMEOUT_SECONDS).close()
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
        with handshake.connect(server, credentials) as secure:
            name = credentials and handshake.trusted_name(secure, server, credentials)
        with handshake.connect(server, credentials, check_name=not name) as secure:
            shaken = True
            if secure.recv(1):  # An HTTP/2 server speaks first, if it accepts us.
                return silent
    except handshake.Distrusted as error:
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
