"""Join the launch, run an all-reduce, and gather what each rank knows."""

import contextlib
import importlib
import os
import platform
import time
from collections.abc import Iterator
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import lightning_envs
from lightning_envs.api import place, process_group
from lightning_envs.cli.doctor import findings, job
from lightning_envs.core import settings
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.integration import hook
from lightning_envs.rendezvous import addresses, gpus
from lightning_envs.rendezvous.exchange import Post
from lightning_envs.session import session

_SHOWN_VARIABLES = (
    *(settings.MODE, settings.TIMEOUT, "TORCH_DEVICE_BACKEND_AUTOLOAD", "MASTER_ADDR", "MASTER_PORT"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", *gpus.VISIBILITY_VARIABLES),
)


def shown_variables() -> dict[str, str]:
    """They are named one by one: others with the same prefixes hold credentials."""
    of_launchers = (name for launcher in session().launchers.all().values() for name in launcher.shown_variables)
    return {name: os.environ[name] for name in (*_SHOWN_VARIABLES, *of_launchers) if name in os.environ}


def examine(seconds: float) -> dict[str, Any] | None:
    """Return the report on rank 0, and None on the others."""
    variables = shown_variables()
    settings.check()
    if session().registered.entries():
        # An environment class can be asked only once Lightning is there.
        importlib.import_module("lightning_fabric")
    launch = place.launch_to_join()
    if (own := place.current()).world_size != launch.world_size:
        raise LaunchError(
            f"This is rank {own.rank} of {own.world_size} by the environment class {own.launcher!r}, which does not "
            "tell enough for a check.\nIts package should register a lightning_envs.Launcher."
        )
    reason = findings.why_chosen(launch, os.environ)
    # A check is no run, and should leave no trace of one.
    os.environ[settings.RUN_ID] = session().identity.claimed["doctor"] = "doctor"
    with session().telling_the_others(launch):
        rendezvous = session().meet(launch, Deadline(seconds))
        with _naming_the_host("forming the process group"):
            launch = process_group.join(launch, None, Deadline(seconds), timedelta(seconds=seconds))
    backend = str(dist.get_backend())
    with _naming_the_host("the all-reduce"):
        milliseconds = _all_reduce(backend)
    ranks: list[dict[str, Any]] = []

    def keep(posts: list[Post]) -> list[None]:
        ranks.extend({"rank": post.rank, "host": post.host, **post.data} for post in posts)
        return [None] * len(posts)

    data = {"local_rank": launch.local_rank, "node_rank": launch.node_rank, **_describe_process(backend)}
    rendezvous.ask("the doctor's report", data, keep, Deadline(seconds))
    if launch.rank != 0:
        return None
    return {
        "ok": True,
        "launcher": launch.launcher,
        "reason": reason,
        "platform": launch.reader or launch.launcher,
        "job": (own_job := session().job()) and job.describe(session().scheduler(), own_job),
        "world_size": launch.world_size,
        "num_nodes": launch.num_nodes,
        "address": launch.main_address,
        "port": launch.main_port,
        "address_source": rendezvous.route.source,
        "backend": backend,
        "all_reduce_ms": round(milliseconds, 3),
        "versions": ranks[0]["versions"],
        "variables": variables,
        "ranks": ranks,
        "warnings": [*findings.warnings(ranks), *session().plugins.faults],
        "trainer": findings.trainer_arguments(launch, ranks[0]["visible_gpus"]),
    }


@contextlib.contextmanager
def _naming_the_host(what: str) -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except (RuntimeError, ValueError) as error:
        raise LaunchError(
            f"The ranks met, but {what} failed: {str(error).strip().splitlines()[0]}\n"
            "Gloo and NCCL use random ports between all hosts. Check the firewall, or name the interface in "
            "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        ) from error


def _all_reduce(backend: str) -> float:
    """Return the milliseconds that one took, after the barrier that made the connections."""
    value = torch.tensor([dist.get_rank() + 1], device="cuda" if backend == "nccl" else "cpu")
    start = time.perf_counter()
    dist.all_reduce(value)
    total = int(value.item())
    elapsed = time.perf_counter() - start
    if total != (expected := sum(range(dist.get_world_size() + 1))):
        raise LaunchError(f"The all-reduce gave {total}, not {expected}.")
    return elapsed * 1000


def _describe_process(backend: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "lightning-envs": lightning_envs.__version__}
    for package in ("torch", "pytorch-lightning", "lightning"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpu = None
    if backend == "nccl":
        index = torch.cuda.current_device()
        gpu = f"cuda:{index} {torch.cuda.get_device_name(index)}"
    return {
        "cpus": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "host_cpus": os.cpu_count(),
        "cores": _bound_cores(),
        "gpu": gpu,
        "visible_gpus": torch.cuda.device_count(),
        "versions": versions,
        "name_is_loopback": addresses.own_name_is_loopback(),
        "hook_loaded": hook.is_installed(),
    }


def _bound_cores() -> int | None:
    """Two hardware threads of one core are still one core."""
    with contextlib.suppress(OSError, AttributeError):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    return None
