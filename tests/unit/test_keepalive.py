import contextlib
import os
import socket
import sys

import pytest

from lightning_envs.rendezvous import store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_a_connection_to_another_address_is_probed_and_no_other_is_touched():
    server = store.listen(0, "", 2)
    with socket.create_server(("127.0.0.1", 0)) as other, socket.create_connection(other.getsockname()) as unrelated:
        socket.setdefaulttimeout(5)
        try:
            client = store.connect("127.0.0.2", server.place.port, "", 5)
        finally:
            socket.setdefaulttimeout(None)
        assert (is_probed(unrelated.fileno()), os.get_blocking(unrelated.fileno())) == (False, True)
    (connection,) = (each for each in map(int, os.listdir("/proc/self/fd")) if peer(each).endswith("127.0.0.2"))
    assert (is_probed(connection), os.get_blocking(connection), client.count("a")) == (True, True, 1)


def peer(descriptor):
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
            with socket.socket(fileno=os.dup(descriptor)) as copy:
                return str(copy.getpeername()[0]) if copy.family != socket.AF_UNIX else ""
    return ""


def is_probed(descriptor):
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        return bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
