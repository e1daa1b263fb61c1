"""What the facts of an examination mean."""

import contextlib
from collections import Counter
from typing import Any

from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.integration import shape
from lightning_envs.launchers.hostlist import compress_hosts
from lightning_envs.rendezvous.exchange import name_ranks
from lightning_envs.session import session


def why_chosen(launch: Launch, environ: Environ) -> str:
    launchers = session().launchers
    if (mode := launchers.mode(environ)) not in ("auto", "off"):
        return f"LIGHTNING_ENVS={mode}"
    if launch.launcher is None:
        hidden = [f"{name} is ignored, since {reason}" for name, reason in launchers.hidden().items()]
        return "; ".join(hidden) or "no launcher's variables are set"
    chosen, outer = launchers.of(launch), []
    for name, launcher in launchers.all().items():
        with contextlib.suppress(LaunchError):
            # One with no marks of its own only reads the variables of the chosen one.
            if (
                name not in (launch.launcher, launch.reader)
                and any(launcher._task_marks(environ))
                and launchers.read(name, environ)
            ):
                outer.append(name)
    return chosen._explain(launch) + (f", and it runs inside {' and '.join(outer)}" if outer else "")


def warnings(ranks: list[dict[str, Any]]) -> list[str]:
    found = []
    if bound := [
        rank["rank"] for rank in ranks if 1 in (rank["cpus"], rank["cores"]) and rank["cpus"] < rank["host_cpus"]
    ]:
        found.append(
            f"Bound to one core, which DataLoader workers will share: {name_ranks(bound)}. "
            "Use `srun --cpus-per-task=N` or `mpirun --bind-to none`."
        )
    nodes = Counter(rank["node_rank"] for rank in ranks)
    if blind := [rank["host"] for rank in ranks if 0 < rank["visible_gpus"] < nodes[rank["node_rank"]]]:
        found.append(
            f"On {compress_hosts(blind)}, tasks see only some of their node's GPUs. If device cgroups hide the others, "
            "NCCL's peer-to-peer transport can crash inside the node. Use `--gpus-per-node` without `--gpu-bind`, or "
            "`--gres-flags=allow-task-sharing` (Slurm 23.11), or else set NCCL_P2P_DISABLE=1, which is slower."
        )
    for package in sorted({package for rank in ranks for package in rank["versions"]}):
        hosts: dict[str, list[str]] = {}
        for rank in ranks:
            hosts.setdefault(rank["versions"].get(package, "none"), []).append(rank["host"])
        if len(hosts) > 1:
            where = "; ".join(f"{version} on {compress_hosts(names)}" for version, names in hosts.items())
            found.append(f"The versions of {package} differ: {where}.")
    looped = [rank["host"] for rank in ranks if rank["name_is_loopback"]]
    if looped and len({rank["host"] for rank in ranks}) > 1:
        found.append(
            f"On {compress_hosts(looped)}, the host's own name means loopback or does not resolve. lightning_envs "
            "works around it, but other programs may not: correct /etc/hosts."
        )
    if unhooked := [rank["host"] for rank in ranks if not rank["hook_loaded"]]:
        found.append(
            f"The hook did not load on {compress_hosts(unhooked)}, so a Trainer there is stock Lightning. Unset "
            "LIGHTNING_ENVS=off and TORCH_DEVICE_BACKEND_AUTOLOAD=0, or call lightning_envs.install()."
        )
    return found


def trainer_arguments(launch: Launch, visible_gpus: int) -> dict[str, object]:
    """What a bare `Trainer()` comes to under this launch."""
    plan = shape.decide(launch, session().launchers.of(launch), shape.Request(visible=visible_gpus or 1))
    arguments: dict[str, object] = {"accelerator": "gpu" if visible_gpus else "cpu"}
    # On uneven nodes no one number is right.
    arguments["devices"] = plan.devices if launch.even else "auto"
    arguments["num_nodes"] = plan.num_nodes
    arguments["strategy"] = "ddp" if launch.world_size * plan.siblings > 1 else "auto"
    return arguments
