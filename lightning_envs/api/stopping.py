"""Stopping and requeueing for loops that own their state: Fabric's, and plain PyTorch's."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import replace
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from lightning_envs.api import guarding, place, sharing, watching
from lightning_envs.core import roles, settings, variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log
from lightning_envs.resilience import leaving, torch_internals
from lightning_envs.resilience.watchdog.own_loops import OwnLoops
from lightning_envs.runs import progress
from lightning_envs.session import session


def should_stop() -> bool:
    """Tell whether it is time to save and call `requeue`: after a warning or SIGTERM, or near the time limit.

    Every rank must call it equally often, and all get their first True at the same call. It is cheap enough for every
    step.
    """
    loop = session().loop or _begin()
    loop.calls += 1
    loop.note_progress(sys._getframe(1))
    if not loop.has_stopped and loop.guard.stops_at(loop.calls):
        loop.note_stop()
    loop.calls_in_peace += not loop.has_stopped
    return bool(loop.has_stopped)


def requeue() -> NoReturn:
    """Wait for all ranks, ask the scheduler to run the job again, and exit with a status other than 0.

    After SIGTERM nothing is asked, so a cancelled job stays cancelled.
    """
    loop = session().loop or _begin()
    guard, objection = loop.guard, None
    guard.wait_for_all("requeue()")
    guard.close()
    watching.end()
    if guard.is_rank_zero and guard.scheduler.name is not None:
        notes = session().identity.notes(guard.job)
        # A script that requeues of its own accord knows why.
        if loop.calls_in_peace or not loop.has_stopped:
            progress.note_progress(notes)
            progress.note_save(notes, 0, guard.job.attempt + 1)
        objection = progress.note_stop(notes, None, {})
    leaving.leave(guard, "The loop has stopped", "", SystemExit, objection, watching.note_end)


class _Loop:
    def __init__(self, launch: Launch) -> None:
        rendezvous = session().meet(launch, Deadline.start()) if launch.world_size > 1 else None
        self._run_id = rendezvous.run_id if rendezvous else sharing.run_id()
        self._places = OwnLoops()
        self._is_managed = session().is_managed(launch)
        self.guard = guarding.guard_for(self._run_id, rendezvous)
        self.guard.watch("loop")
        self.calls = self.calls_in_peace = 0
        self.has_stopped = False
        atexit.register(self._close, os.getpid())

    def note_progress(self, caller: FrameType) -> None:
        self._places.note_call(caller)
        if session().pulse is None and self._is_managed and not self.has_stopped and not settings.is_off():
            watching.begin(
                self.guard.rendezvous, self._run_id, lambda: bool(session().running) or self._places.is_running()
            )
            if (attempt := session().attempt) is not None:
                # The script's own numbering of its steps is not known.
                attempt.begin_training(lambda: None)
            # Last registered, so first to run: the wait for the other ranks at exit is no stall.
            atexit.register(watching.end)
        if (pulse := session().pulse) is not None:
            pulse.ticks += 1
            pulse.steps += 1
            pulse.has_had_a_batch = pulse.steps > 1

    def note_stop(self) -> None:
        """The script may leave without calling `requeue`."""
        self.has_stopped = True
        if (attempt := session().attempt) is not None:
            attempt.end_at_exit = "terminated" if signal.SIGTERM in session().signals.received else "warned"

    def _close(self, pid: int) -> None:
        if os.getpid() == pid:
            self.guard.close()


def _begin() -> _Loop:
    if threading.current_thread() is not threading.main_thread() or roles.data_worker() is not None:
        raise LaunchError("should_stop() and requeue() need signals.\nCall them on the main thread of each rank.")
    settings.requeues()
    signals = session().signals
    if not signals.protects_workers and torch_internals.has_started_workers() and multiprocessing.active_children():
        log.warning(
            "DataLoader workers that are already running would not survive a signal to the whole job. "
            "Call should_stop() once before the loop."
        )
    environment = getattr(session().latest_arrangement, "environment", None)
    chosen = getattr(environment, "requeue_signal", None)
    signals.arm(guarding.warning_signals(chosen) or (int(chosen or signal.SIGUSR1),))
    signals.note_sigterm_here()
    signals.hold_back_submitit()
    guarding.protect_workers()
    session().loop = loop = _Loop(_ranks_of_the_loop())
    return loop


def _ranks_of_the_loop() -> Launch:
    """The process group has the last word: a script may have spawned its ranks itself."""
    launch = place.launch_to_join()
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == launch.world_size:
        return launch
    address, port = variables.main_address(os.environ), variables.main_port(os.environ)
    if dist.get_world_size() > 1 and not (address and port):
        raise LaunchError(
            f"should_stop() cannot reach the {dist.get_world_size()} ranks of the process group.\n"
            "Set MASTER_ADDR and MASTER_PORT, or form the group with lightning_envs.init_process_group()."
        )
    rank, size = dist.get_rank(), dist.get_world_size()
    # Which ranks share a host does not matter here.
    spawned = Launch(rank=rank, world_size=size, local_rank=rank, local_world_size=size)
    return replace(spawned, main_address=address, main_port=port)
