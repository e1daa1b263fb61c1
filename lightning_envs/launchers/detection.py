"""The readers in order: the one answer for the Trainer, the early rank, the helpers and `doctor`."""

import functools
import os
from collections.abc import Callable
from importlib.metadata import entry_points

from lightning_envs.core import membership, processes, variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import bagua, lightning, lsf, mpich, openmpi, preset, slurm, torchelastic

ENVIRONMENTS_GROUP = "lightning_envs.environments"
NO_LAUNCHER = Launch(left_to_lightning=True)
INDEPENDENT = Launch()

# Innermost first.
READERS: dict[str, Callable[[Environ], Launch | None]] = {
    "bagua": bagua.read,
    "torchelastic": torchelastic.read,
    "openmpi": openmpi.read,
    "mpich": mpich.read,
    "slurm": slurm.read,
    "preset": preset.read,
}
_MODES = ("auto", "off", "independent")


def mode(environ: Environ = os.environ) -> str:
    """Return LIGHTNING_ENVS: one of the three modes, or a launcher's name."""
    value = (variables.text(environ, "LIGHTNING_ENVS") or "auto").lower()
    if value in _MODES or value in READERS or value in _registered_names():
        return value
    raise variables.invalid(
        environ, "LIGHTNING_ENVS", f"one of {', '.join(dict.fromkeys([*_MODES, *READERS, *_registered_names()]))}"
    )


def current() -> Launch:
    """Describe this process's place in its job; with no launcher it is rank 0 of 1.

    Raises:
        LaunchError: If a launcher is present but its variables are broken or incomplete.
    """
    if (joined := membership.recall()) is not None:
        return joined.launch
    if processes.is_worker_of_a_server():
        return NO_LAUNCHER
    return detect(observed_environ())


def requested() -> Launch:
    """Like `current`, for a script that asks for one of our classes: that outweighs an escape from Slurm."""
    launch = current()
    if launch is NO_LAUNCHER and not processes.is_worker_of_a_server():
        return slurm.read(observed_environ()) or launch
    return launch


def detect(environ: Environ) -> Launch:
    """Choose the innermost launcher."""
    chosen = mode(environ)
    if (sibling := lightning.read_sibling(environ)) is not None:
        return sibling
    if chosen == "independent":
        return INDEPENDENT
    if chosen in READERS:
        if (launch := READERS[chosen](environ)) is None:
            raise LaunchError(
                f"LIGHTNING_ENVS={chosen} was asked for, but {chosen} did not start this process.\n"
                "Launch with it, or unset LIGHTNING_ENVS."
            )
        return launch
    if (launch := bagua.read(environ) or torchelastic.read(environ) or lsf.read(environ)) is not None:
        return launch
    launch = openmpi.read(environ) or mpich.read(environ)
    if launch is None and not slurm.is_escaped(environ):
        launch = slurm.read(environ)
    if _lightning_may_be_innermost(environ, launch) and (own := lightning.read(environ)) is not None:
        return own
    if launch is None or _is_unknown_inner_launcher(environ, launch):
        return preset.read(environ) or NO_LAUNCHER
    return launch


def observed_environ() -> Environ:
    """The variables, corrected with what only I/O can tell."""
    if mpich.must_ask_for_size(os.environ):
        from lightning_envs.launchers import pmi

        # Exported, so that no child of this rank introduces itself to Hydra again.
        os.environ["PMI_SIZE"] = str(pmi.conversation().size)
    if "SLURM_PTY_PORT" in os.environ and not _may_be_in_terminal_shell():
        return {**os.environ, "SLURM_PTY_PORT": ""}
    return os.environ


def is_helper() -> bool:
    """Tell a process that a rank's own program started, such as a pool worker: it has the rank's variables."""
    # Elsewhere, RANK may be an export of the parent's, which its own start did not have.
    by_rank = current().launcher == "preset"

    def marks(environ: Environ) -> list[str | None]:
        return [*lightning.task_marks(environ), environ.get(lightning.PARENT), environ.get("RANK") if by_rank else None]

    own = marks(os.environ)
    for _, parent in processes.lineage():
        if marks(parent.environ) != own:
            return False
        # Shells and wrappers such as `conda run` do not load torch.
        if processes.is_multiprocessing_child() or "libtorch" in parent.read("maps"):
            return True
    return False


@functools.cache
def _registered_names() -> list[str]:
    return [entry.name.lower() for entry in entry_points(group=ENVIRONMENTS_GROUP)]


def _lightning_may_be_innermost(environ: Environ, outer: Launch | None) -> bool:
    """Beside a launcher of several tasks, NODE_RANK is a stale copy unless stock Lightning would run by it."""
    if outer is None or outer.world_size == 1:
        return True
    stock_detects_slurm = "SLURM_NTASKS" in environ and environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    return outer.local_world_size == 1 and outer.even is not False and not stock_detects_slurm


def _is_unknown_inner_launcher(environ: Environ, outer: Launch) -> bool:
    if not all(variables.text(environ, name) for name in preset.COMPLETE_SET):
        return False
    return variables.integer(environ, "WORLD_SIZE", 1) != outer.world_size


@functools.cache
def _may_be_in_terminal_shell() -> bool:
    """SLURM_PTY_PORT also reaches the steps started from a terminal, and every task of `srun --pty python`."""
    for task, parent in processes.lineage():
        if parent.read("comm").strip() == "slurmstepd":
            return task.has_terminal and task.pid != os.getpid()
    return True
