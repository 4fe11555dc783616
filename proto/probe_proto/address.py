"""Hosts and ports."""

import ipaddress
import re
from dataclasses import dataclass

from probe_proto.errors import UsageError
from probe_proto.messages import DEFAULT_PORT

_HOST_NAME = re.compile(r"(?=.{1,253}$)(?![\d.]+$)\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?", re.ASCII)


@dataclass(frozen=True)
class Address:
    """A server's host and port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: object, name: str) -> Address:
    """Read `HOST[:PORT]`. An IPv6 host needs brackets only before a port."""
    if not isinstance(text, str) or "://" in text:
        raise UsageError(f"{name}: {text!r} is not HOST[:PORT]; write it like gpu-host:59208")
    host, colon, port = text.strip().rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        return Address(parse_host(text, name), DEFAULT_PORT)
    return Address(parse_host(host, name), parse_port(port, name))


def parse_host(text: object, name: str) -> str:
    if isinstance(text, str):
        host = text.strip().removeprefix("[").removesuffix("]")
        if is_ip_address(host) or _HOST_NAME.fullmatch(host):
            return host
    raise UsageError(f"{name}: {text!r} is not a host; give a name or an IP address")


def parse_port(value: object, name: str, lowest: int = 1) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"\d{1,5}", text) or not lowest <= int(text) <= 65535:
        raise UsageError(f"{name}: {value!r} is not a port; give a number from {lowest} to 65535")
    return int(text)


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
