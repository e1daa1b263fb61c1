"""All that differs between launchers. An instance of the base class itself stands for no launcher."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from lightning_envs.core.deadline import Deadline
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.core.variables import Environ

# Opens rank 0's store at once, and returns the port and this host's names and addresses.
Listen = Callable[[Route], tuple[int, list[str]]]


class Launcher:
    """A program that starts a job's processes. Override `read`, and register the class in `lightning_envs.launchers`.

    Attributes:
        depth: Of the launchers that claim a process, the deepest started it. The platforms that start one process a
            node have less than 10, srun has 10, the MPI launchers 30 to 40, and torchrun 60.
        command: What people type, for messages. The default is the name of the entry point.
        nodes_option: How to ask for `{}` nodes, for messages.
        tasks_option: How to ask for `{}` processes on each node, for messages.
        shown_variables: Variables that `doctor` prints. Name none that may hold a secret.
    """

    depth: int = 20
    command: str = ""
    nodes_option: str = "{} nodes"
    tasks_option: str = "{} processes on each node"
    shown_variables: tuple[str, ...] = ()

    def read(self, environ: Environ) -> Launch | None:
        """Describe this process, or return None if this launcher did not start it.

        It is called often and on every rank, so it may read a local file, but runs no command and calls no server.

        Raises:
            LaunchError: If this launcher started the process, but its variables are broken.
        """
        return None

    # The rest is for our own launchers, and may change.

    # What `doctor` gives as the reason for choosing this launcher.
    _evidence = "its variables are set"
    _rank_variable: str | None = None
    # Unless it names several processes, the launcher's other variables are strays, and may be broken.
    _size_variable: str | None = None
    # They tell one task from another. The default is to go by what `read` makes of all variables.
    _task_variables: tuple[str, ...] | None = None
    # Of the variables that are set anew at each launch. The default is the name in capitals.
    _variable_prefixes: tuple[str, ...] | None = None
    # People start sweeps with it as well as jobs.
    _starts_sweeps = True
    # People type the ranks, so these come in blocks, and two processes may have the same.
    _ranks_by_hand = False
    # It sets RANK and WORLD_SIZE itself, so these are no sign of a launcher inside it.
    _sets_rank = False
    # The launcher that took such launches in release 0.1. Where that one still would, they keep its name and class.
    _formerly: str | None = None
    # It ends with 1, whatever the status of a failed rank.
    _changes_status = False
    _hint_for_one_task = ""

    def _observe(self, environ: Environ) -> Environ:
        """Correct the variables with what only I/O can tell."""
        return environ

    def _why_hidden(self, environ: Environ) -> str | None:
        """Say how the user has hidden this launcher from Lightning, if so."""
        return None

    def _overrules(self, environ: Environ, deeper: Launch) -> bool:
        """Tell whether this launcher runs inside a deeper one after all."""
        return False

    def _explain(self, launch: Launch) -> str:
        return self._evidence

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        """Complete the `given` route, which holds the launch's address and port."""
        is_complete = given.hosts and given.given_port
        return given if is_complete or not launch.identity else given.with_derived_ports(launch)

    def _lets_rank_zero_lead(self, launch: Launch) -> bool:
        """Tell whether rank 0 can look for the others in the background, while the script goes on."""
        return True

    def _wait_until_script_may_go_on(self, launch: Launch) -> None:
        """Called on a rank 0 that has begun to do so."""

    def _lasting_folder(self, environ: Environ) -> Path | None:
        """A folder of this node that outlives the launcher's restarts of its processes."""
        return None

    def _restarts(self, environ: Environ) -> int | None:
        """How often the launcher has restarted its processes after a failure, or None if it never would."""
        return None

    def _task_marks(self, environ: Environ) -> list[str]:
        """Values that a task passes on to all that it starts, until another launcher comes between."""
        if self._task_variables is not None:
            return [environ.get(name, "") for name in self._task_variables]
        with contextlib.suppress(Exception):
            if (launch := self.read(environ)) is not None:
                return [f"{launch.identity}/{launch.rank}"]
        return [""]
