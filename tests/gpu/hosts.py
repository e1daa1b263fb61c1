"""Two NCCL ranks with one GPU. NCCL refuses that on one host, so each rank gets a host name of its own."""

import socket
import subprocess
import sys
import tempfile

import pytest
import torch

NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
# Both are the loopback.
HOSTS = ("localhost", "127.0.0.1")
_NAMED = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.executable, sys.argv[2:])"
_OVER_TCP = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def on_two_hosts(arguments, folder, environ):
    """Run torchrun on each. The status is 0 only if both are."""
    if subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to set a host name")
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *job]
    with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as log:
        options = {"cwd": folder, "env": {**environ, **_OVER_TCP}, "stdout": out, "stderr": log}
        named = ["timeout", "--kill-after=35", "120", "unshare", "--uts", sys.executable, "-c", _NAMED]
        agents = [
            subprocess.Popen([*named, host, *torchrun, f"--node-rank={rank}", *arguments], **options)
            for rank, host in enumerate(HOSTS)
        ]
        status = max(abs(agent.wait()) for agent in agents)
        out.seek(0)
        log.seek(0)
        assert status not in (124, 137), log.read()
        return subprocess.CompletedProcess(arguments, status, out.read(), log.read())
