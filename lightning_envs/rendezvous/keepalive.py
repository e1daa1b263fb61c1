"""A wait for a stop may be silent for days, and firewalls drop idle connections. TCPStore has no option for this."""

import contextlib
import ipaddress
import os
import socket

_IDLE_SECONDS = 60


def keep_alive(address: str, port: int) -> None:
    """Have the kernel probe this process's connections to that place. Only on Linux."""
    with contextlib.suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                    _keep_if_connected(descriptor, address, port)


def _keep_if_connected(descriptor: int, address: str, port: int) -> None:
    # With this type, Python leaves the descriptor's mode alone even if the script has set a default timeout.
    borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        if borrowed.family in (socket.AF_INET, socket.AF_INET6):
            peer, peer_port = borrowed.getpeername()[:2]
            if (_plain(peer), peer_port) == (_plain(address), port):
                borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
                borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    finally:
        borrowed.detach()


def _plain(address: str) -> object:
    """torch reaches an IPv4 host through an IPv6 socket."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed
