"""Host names, addresses and network interfaces."""

import contextlib
import ipaddress
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> list[str]:
    """Return the host's addresses, or none if the name does not resolve."""
    try:
        # Given text, it would first import the IDNA codec, which takes longer than a whole rendezvous.
        found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_own(address: str) -> bool:
    try:
        with socket.socket(_family(address)) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def own_name_is_loopback() -> bool:
    """Debian and Ubuntu install a host's name so. Gloo then listens on loopback, as it does for an unknown name."""
    addresses = resolve(socket.gethostname())
    return not addresses or is_loopback(addresses[0])


def own_addresses() -> list[str]:
    return [address for address in _interfaces() if not is_loopback(address) and not address.startswith("fe80")]


def interface_towards(peer: str) -> str | None:
    # Connecting a datagram socket picks the route and sends nothing.
    with contextlib.suppress(OSError), socket.socket(_family(peer), socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return _interfaces().get(probe.getsockname()[0])
    return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _interfaces() -> dict[str, str]:
    """Map this host's addresses to their interfaces."""
    import fcntl

    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[socket.inet_ntoa(answer[20:24])] = name
    with contextlib.suppress(OSError):
        for client in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = client.split()
            found[str(ipaddress.IPv6Address(int(digits, 16)))] = name
    return found
