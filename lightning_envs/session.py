"""The one owner of a process's state: its launch, its connections, its shared values and its run id."""

import contextlib
import importlib
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_envs.core import plugins, roles, settings, variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.job import Job
from lightning_envs.core.launch import Launch
from lightning_envs.launchers.base import Launcher
from lightning_envs.launchers.detection import NO_LAUNCHER, Launchers
from lightning_envs.launchers.registered import RegisteredEnvironments
from lightning_envs.rendezvous.broadcast import Broadcasts
from lightning_envs.rendezvous.early import EarlyRendezvous
from lightning_envs.rendezvous.relay import Relay
from lightning_envs.resilience.signals import Signals
from lightning_envs.resilience.time_limit import TimeLimit
from lightning_envs.runs import membership
from lightning_envs.runs.handover import SharedValues
from lightning_envs.runs.identity import RunIdentity
from lightning_envs.schedulers.base import Scheduler
from lightning_envs.schedulers.detection import Schedulers

if TYPE_CHECKING:
    from lightning_envs.rendezvous.rendezvous import Rendezvous
    from lightning_envs.resilience.checkpoints import CheckpointDirectory
    from lightning_envs.resilience.watchdog.pulse import Pulse
    from lightning_envs.resilience.watchdog.watch import Watch
    from lightning_envs.runs.history import Attempt

T = TypeVar("T")
_RUN_ID = "run id"


class Session:
    """It imports torch only to meet other ranks, and reads the variables anew until this process has joined a job."""

    def __init__(self) -> None:
        self.plugins = plugins.Plugins()
        self.launchers = Launchers(self.plugins)
        self.schedulers = Schedulers(self.plugins)
        self.registered = RegisteredEnvironments(self.plugins, self.launchers)
        self.identity = RunIdentity(self.launchers, self.job, self.scheduler)
        self.shared = SharedValues(self.launchers)
        self.signals = Signals()
        self.relay = Relay()
        self.broadcasts = Broadcasts()
        # The Trainers that are running, the innermost last.
        self.running: list[Any] = []
        # The (rank, size) pairs that datasets were given since a Trainer last settled them.
        self.handed_out: set[tuple[int, int]] = set()
        # The anchors of a process that has no other workers.
        self.anchors: dict[str, str] = {}
        # Lightning asks for callbacks right after it has built a strategy, and passes neither it nor the Trainer.
        self.latest_arrangement: Any = None
        self.latest_needs_no_callback = False
        # The number of fits of each kind so far, and the checkpoints of those that have ended.
        self.fits: Counter[str] = Counter()
        self.fits_before_setup: Counter[str] = Counter()
        self.finished: list[CheckpointDirectory] = []
        # The fit that we guard.
        self.fit: Any = None
        # By kind of fit: the folder of the last one, if that has ended with only additions to the script's checkpoints.
        self.dispensable: dict[str, CheckpointDirectory] = {}
        # The folder of the last fit, if an exception has ended that.
        self.failed: CheckpointDirectory | None = None
        # Spent on saves that follow the script's.
        self.seconds_following = 0.0
        # The loop that calls `should_stop`.
        self.loop: Any = None
        # While the watchdog is on: the Trainer, if it is one's, what counts the progress, and the threads.
        self.watched: Any = None
        self.pulse: Pulse | None = None
        self.watch: Watch | None = None
        # On rank 0: this process in the run's history.
        self.attempt: Attempt | None = None
        self.time_limits: dict[Job, TimeLimit] = {}
        self._rendezvous: dict[Hashable, Rendezvous] = {}
        self._meeting = threading.RLock()
        self._early: EarlyRendezvous | None = None
        self._said: set[Hashable] = set()
        self._variables_with_no_runtime: object = None

    def launch(self) -> Launch:
        if (joined := membership.recall()) is not None:
            return joined.launch
        if roles.is_worker_of_a_server():
            return NO_LAUNCHER
        return self.launchers.detect_own()

    def has_no_runtime(self) -> bool:
        """No launcher, hidden or not, and no scheduler. Every Trainer asks, so a yes holds until a variable changes."""
        now = variables.snapshot()
        if membership.recall() is None and now == self._variables_with_no_runtime:
            return True
        with contextlib.suppress(LaunchError):
            if self.scheduler().name is None and not self.launchers.hidden() and self.launch() is NO_LAUNCHER:
                if self.launchers.are_loaded() and not roles.is_worker_of_a_server():
                    self._variables_with_no_runtime = now
                return True
        return False

    def requested_launch(self) -> Launch:
        """For a script that asks for one of our classes: that outweighs its hiding of a launcher."""
        launch = self.launch()
        if launch is NO_LAUNCHER and not roles.is_worker_of_a_server():
            for name in self.launchers.hidden():
                return self.launchers.read(name, self.launchers.observed()) or launch
        return launch

    def scheduler(self) -> Scheduler:
        return self.schedulers.detect(os.environ)

    def is_managed(self, launch: Launch) -> bool:
        """Tell whether a launcher or a scheduler watches over this process."""
        return launch.launcher is not None or self.scheduler().name is not None

    def job(self) -> Job | None:
        """Only rank 0 is sure of the attempt: thousands of ranks must not all ask the scheduler."""
        try:
            job = self.scheduler().read(os.environ)
        except LaunchError as error:
            self.warn_once(f"This process is not taken for part of a job, and will not be requeued: {error}")
            return None
        if job is None:
            return None
        rank, launcher = 0, Launcher()
        with contextlib.suppress(LaunchError):
            rank, launcher = (launch := self.launch()).rank, self.launchers.of(launch)
        job = job if rank else self.identity.counted(job)
        return replace(job, status_changed_by=launcher.command) if launcher._changes_status else job

    def known_run_id(self, launch: Launch) -> str | None:
        joined = membership.recall()
        return self.shared.recall(_RUN_ID, launch) or (joined.run_id if joined is not None else None)

    def run_id(self, launch: Launch) -> str:
        if (value := self.identity.named() or self.shared.recall(_RUN_ID, launch)) is not None:
            return value
        with self._meeting:
            value = self.known_run_id(launch)
            if value is None and launch.world_size > 1 and not self._leads(launch):
                value = self.meet(launch, Deadline.start()).run_id
            elif value is None:
                self.identity.keep(value := self.identity.choose(self.identity.recall()))
            self.shared.remember(_RUN_ID, value, launch)
        return value

    def held(self, launch: Launch) -> "Rendezvous | None":
        rendezvous = self._rendezvous.get(_key(launch))
        return rendezvous if rendezvous is not None and rendezvous.nonce else None

    def meet(self, launch: Launch, deadline: Deadline) -> "Rendezvous":
        """Return the launch's rendezvous, holding it first if need be."""
        with self._meeting:
            early, self._early = self._early, None
            if early is not None and early.pid == os.getpid():
                early.join(deadline.left)
            rendezvous = self.held(launch) or self._hold(launch, deadline)
        self.relay.drop()
        return rendezvous

    def detect_for_all(self, detect: Callable[[], T]) -> T:
        """Call `detect`. If one bad setting is all that makes it fail, the other ranks can still be told."""
        try:
            return detect()
        except LaunchError:
            launch = NO_LAUNCHER
            with contextlib.suppress(LaunchError):
                launch = self.launchers.detect({**os.environ, settings.MODE: ""})
            with self.telling_the_others(launch):
                raise

    @contextlib.contextmanager
    def telling_the_others(self, launch: Launch, *, unless: Callable[[], bool] = bool) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            failure = error
            if launch.world_size > 1 and not (unless() or isinstance(error, LaunchTimeout)):
                self.relay.hold(lambda deadline: self._connect(launch, deadline).report_failure(failure, deadline))
            raise

    def has_happened(self, event: Hashable) -> bool:
        return event in self._said

    def first_time(self, event: Hashable) -> bool:
        is_first = not self.has_happened(event)
        self._said.add(event)
        return is_first

    def warn_once(self, message: str) -> None:
        if self.first_time(message):
            warnings.warn(message, stacklevel=2)

    def _leads(self, launch: Launch) -> bool:
        """Rank 0 chooses the run id, so it need not wait for the others, who may not ask for it."""
        launcher = self.launchers.of(launch)
        if launch.rank != 0 or self.held(launch) or not launcher._lets_rank_zero_lead(launch):
            return False
        _check_can_meet(launch)
        # Not in the background: a script that goes on would import torch at the same time.
        importlib.import_module("lightning_envs.rendezvous.rendezvous")
        self._early = EarlyRendezvous(lambda deadline: self._hold(launch, deadline))
        if self._early.is_over_soon():
            return False
        launcher._wait_until_script_may_go_on(launch)
        return True

    def _hold(self, launch: Launch, deadline: Deadline) -> "Rendezvous":
        _check_can_meet(launch)
        with self.telling_the_others(launch):
            _check_address(launch)
        with self.telling_the_others(launch, unless=lambda: _key(launch) not in self._rendezvous):
            rendezvous = self._connect(launch, deadline)
            known = self.identity.named() or self.known_run_id(launch) or self.identity.recall()
            # Rank 0 may have handed out its id while it waited.
            rendezvous.complete(known, lambda found: self.identity.choose(self.known_run_id(launch) or found), deadline)
            if launch.local_rank == 0:
                self.identity.keep(rendezvous.run_id)
        return rendezvous

    def _connect(self, launch: Launch, deadline: Deadline) -> "Rendezvous":
        from lightning_envs.rendezvous.rendezvous import Rendezvous

        if _key(launch) not in self._rendezvous:
            self._rendezvous[_key(launch)] = Rendezvous(launch, self.launchers.of(launch), self.scheduler(), deadline)
        return self._rendezvous[_key(launch)]


def _key(launch: Launch) -> Hashable:
    # Beside an identity the port is left out, since it may be our own export or a user's later one.
    return launch.launcher, launch.identity or launch.main_port, launch.rank, launch.world_size


def _check_can_meet(launch: Launch) -> None:
    if launch.provisional:
        raise LaunchError(
            "NODE_RANK is set, so the number of ranks is not known until the Trainer starts them.\n"
            "Make this call later, or set RANK to the node's index and WORLD_SIZE to the number of nodes instead."
        )
    if launch.world_size > 1 and roles.data_worker() is not None:
        raise LaunchError("A DataLoader worker cannot meet the other ranks.\nMake this call before the workers start.")


def _check_address(launch: Launch) -> None:
    """Detection passes over a bad value, since a single process does not use it."""
    for known, read in ((launch.main_address, variables.main_address), (launch.main_port, variables.main_port)):
        if launch.world_size > 1 and not known:
            read(os.environ)


_current = Session()


def session() -> Session:
    return _current
