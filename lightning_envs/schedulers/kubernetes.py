"""The controllers of Kubernetes that restart a job's pods. Any other pod, such as a notebook's, is no job."""

import contextlib
import functools
import re
import socket
from pathlib import Path

from lightning_envs.core import settings, variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import RESTART_STATUS, Scheduler

_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_HOST_LIST = re.compile(r"VC_(\w+)_HOSTS")
# What a pod is told of its namespace's services, and what manifests commonly map in from the pod and its node.
_VOLATILE = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_[0-9]+_(TCP|UDP|SCTP)\w*)?|IPS?)|(.*_)?(POD|NODE|HOST)_\w+"
    r"|.*(RESTART|RETRY|ATTEMPT|FAILURE_COUNT|PCIDEVICE).*"
)
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|\[?::1\]?|0\.0\.0\.0")


class Kubernetes(Scheduler):
    depth = 10
    requeue_status = RESTART_STATUS
    _status_needs = "a restart policy or a `backoffLimit` with room left"
    _doubt = (
        "Kubernetes does not tell a restart from a new job of the same name. If this is a new job, stop it, and give "
        f"it another name or another {settings.RUN_ID}."
    )
    _variable_prefixes = ("KUBERNETES_", "K8S_")

    def read(self, environ: Environ) -> Job | None:
        if not is_pod(environ):
            return None
        # No variable names the job, but the name of its first pod begins with it.
        for name in ("PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", *volcano_host_lists(environ)[:1]):
            if first_pod := _pod_in(environ.get(name, "")):
                return Job(first_pod, cluster=self._namespace)
        if (index := variables.integer(environ, "JOB_COMPLETION_INDEX")) is not None:
            # With `hostNetwork`, the name is the node's.
            if (pod := _own_pod(environ)).endswith(f"-{index}") and not joins_its_indices(environ):
                return Job(pod, cluster=self._namespace, array=pod.removesuffix(f"-{index}"), task=index)
            if pod.endswith(f"-{index}"):
                return Job(pod.removesuffix(f"-{index}"), cluster=self._namespace)
            if joins_its_indices(environ) and (first_pod := _pod_in(environ["MASTER_ADDR"])):
                return Job(first_pod.removesuffix("-0"), cluster=self._namespace)
        run_id = settings.run_id(environ)
        if run_id is not None and index is not None and not joins_its_indices(environ):
            return Job(f"{run_id}-{index}", cluster=self._namespace, array=run_id, task=index)
        return None if run_id is None else Job(run_id, cluster=self._namespace)

    def _is_volatile(self, variable: str) -> bool:
        return super()._is_volatile(variable) or _VOLATILE.fullmatch(variable) is not None

    @functools.cached_property
    def _namespace(self) -> str | None:
        with contextlib.suppress(OSError):
            return _NAMESPACE.read_text().strip()
        return None


def is_pod(environ: Environ) -> bool:
    return any(variables.text(environ, name) for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_PORT"))


def joins_its_indices(environ: Environ) -> bool:
    """A sweep's pods may have a size and an address too, for their own ranks."""
    if not is_pod(environ) or variables.text(environ, "JOB_COMPLETION_INDEX") is None:
        return False
    size, address = variables.text(environ, "WORLD_SIZE"), variables.text(environ, "MASTER_ADDR")
    if size in (None, "1", variables.text(environ, "LOCAL_WORLD_SIZE")) or not address or _LOOPBACK.fullmatch(address):
        return False
    return environ["JOB_COMPLETION_INDEX"].strip() == "0" or _pod_in(address) != _own_pod(environ)


def _own_pod(environ: Environ) -> str:
    return variables.text(environ, "HOSTNAME") or socket.gethostname()


def volcano_host_lists(environ: Environ) -> list[str]:
    """The variables that list each task's pods, the main task's first."""
    names = (
        [name for name in environ if _HOST_LIST.fullmatch(name) and environ[name].strip()] if is_pod(environ) else []
    )
    return sorted(names, key=lambda name: (name not in ("VC_MASTER_HOSTS", "VC_CHIEF_HOSTS"), name))


def _pod_in(address: str) -> str | None:
    """A number or `localhost` may be the address of any job."""
    match = re.match(r"\s*([a-z0-9-]*[a-z][a-z0-9-]*)", address)
    return match[1] if match and match[1] != "localhost" else None
