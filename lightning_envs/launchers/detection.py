"""Choose the innermost launcher: the one answer for the Trainer, the early rank, the helpers and `doctor`."""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable
from importlib.metadata import EntryPoint
from typing import TypeVar

from lightning_envs.core import plugins, processes, roles, settings, variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch, alone
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import siblings
from lightning_envs.launchers.base import Launcher

T = TypeVar("T")

NO_LAUNCHER = alone(left_to_lightning=True)
INDEPENDENT = alone()


class Launchers:
    def __init__(self, installed: plugins.Plugins) -> None:
        self._installed = installed
        self._by_name: dict[str, Launcher] = {}
        self._outside: dict[str, EntryPoint] = {}
        self._by_depth: list[list[tuple[str, Launcher]]] = []
        self._settled = False
        self._last_found: tuple[object, Launch] = None, NO_LAUNCHER

    def all(self) -> dict[str, Launcher]:
        """By name, the deepest first."""
        if not self._settled:
            self._load()
        return self._by_name

    def are_loaded(self) -> bool:
        """False while a plugin's import waits for Lightning's, or the other way round."""
        self.all()
        return self._settled

    def of(self, launch: Launch) -> Launcher:
        return self.all().get(launch.reader or launch.launcher or "") or Launcher()

    def is_outside(self, name: str) -> bool:
        return name in self.all() and name in self._outside

    def mode(self, environ: Environ = os.environ) -> str:
        environments = (entry.name.lower() for entry in self._installed.entries[plugins.ENVIRONMENTS])
        return settings.mode(environ, {*self.all(), *environments})

    def observed(self) -> Environ:
        environ: Environ = os.environ
        for launcher in self.all().values():
            environ = launcher._observe(environ)
        return environ

    def detect_own(self) -> Launch:
        """Lightning asks a dozen times while ranks join, so a launcher's answer holds until a variable changes."""
        now, (then, launch) = (os.getpid(), variables.snapshot()), self._last_found
        if now != then:
            launch = self.detect(self.observed())
            self._last_found = now if launch.launcher is not None and self._settled else None, launch
        return launch

    def detect(self, environ: Environ) -> Launch:
        chosen = self.mode(environ)
        if settings.parent_note(environ) and (sibling := siblings.read(environ, self.task_marks(environ))):
            return sibling
        if chosen == "independent":
            return INDEPENDENT
        if chosen not in self.all() or self._is_an_environments_name(chosen):
            found = self._innermost(environ)
            return NO_LAUNCHER if found is None else self._under_released_name(found, environ)
        if (launch := self.read(chosen, environ)) is None:
            raise LaunchError(
                f"LIGHTNING_ENVS={chosen} was asked for, but {chosen} did not start this process.\n"
                "Launch with it, or unset LIGHTNING_ENVS."
            )
        return launch

    def hidden(self) -> dict[str, str]:
        """The launchers that the user has hidden from Lightning, and how."""
        environ = self.observed()
        return {name: reason for name, launcher in self.all().items() if (reason := launcher._why_hidden(environ))}

    def read(self, name: str, environ: Environ) -> Launch | None:
        """Ask one launcher. Where it names no address or port, the user's count."""
        try:
            launch = self.all()[name].read(environ)
            if launch is None:
                return None
            _check_place(launch)
        except LaunchError as error:
            if self.mode(environ) != name and _are_strays(self.all()[name], environ):
                return None
            if not self._is_an_environments_name(name):
                raise
            warnings.warn(f"The launch is left to the registered environment {name!r}: {error}", stacklevel=1)
            return None
        except Exception as error:
            self._blame(name, error)
            return None
        return launch._replace(
            launcher=name,
            main_address=launch.main_address or _if_valid(variables.main_address, environ),
            main_port=launch.main_port or _if_valid(variables.main_port, environ),
            may_start_siblings=launch.may_start_siblings or self.is_outside(name),
        )

    def task_marks(self, environ: Environ) -> list[str]:
        return [mark for launcher in self.all().values() for mark in launcher._task_marks(environ)]

    def variable_prefixes(self) -> tuple[str, ...]:
        prefixes = (
            (each._variable_prefixes, re.sub(r"\W", "_", f"{name}_".upper())) for name, each in self.all().items()
        )
        return tuple(prefix for given, default in prefixes for prefix in ([default] if given is None else given))

    def is_helper(self, launch: Launch) -> bool:
        """Tell a process that a rank's own program started, such as a pool worker: it has the rank's variables."""
        # Under other launchers, RANK may be an export of the parent's, which its own start did not have.
        rank_variable = self.of(launch)._rank_variable if self.of(launch)._ranks_by_hand else None

        def marks(environ: Environ) -> list[str | None]:
            return [*self.task_marks(environ), settings.parent_note(environ), environ.get(rank_variable or "")]

        own = marks(os.environ)
        for _, parent in processes.lineage():
            if marks(parent.environ) != own:
                return False
            # Shells and wrappers such as `conda run` do not load torch.
            if roles.is_multiprocessing_child() or "libtorch" in parent.read("maps"):
                return True
        return False

    def _innermost(self, environ: Environ) -> Launch | None:
        found = None
        for peers in self._by_depth:
            claims = []
            for name, launcher in peers:
                if found is not None and not (launcher._overrules(environ, found) and self._is_seen(launcher, environ)):
                    continue
                if not launcher._why_hidden(environ) and (launch := self.read(name, environ)) is not None:
                    claims.append(launch)
            if not claims:
                continue
            if any((claim.rank, claim.world_size) != (claims[0].rank, claims[0].world_size) for claim in claims[1:]):
                raise LaunchError(
                    f"Launchers of the same depth disagree about this process: {' and '.join(map(str, claims))}.\n"
                    f"Name the one that started it, as in LIGHTNING_ENVS={claims[0].launcher}."
                )
            found = claims[0]
            if not self._may_start_unmarked_launchers(found):
                break
        return found

    def _under_released_name(self, launch: Launch, environ: Environ) -> Launch:
        with contextlib.suppress(LaunchError):
            if (name := self.of(launch)._formerly) and not self.is_outside(name) and self.all()[name].read(environ):
                return launch._replace(launcher=name, reader=launch.launcher)
        return launch

    def _may_start_unmarked_launchers(self, deeper: Launch) -> bool:
        """Only a task that may stand for a whole node does."""
        # An outside launcher cannot say whether it sets RANK or NODE_RANK itself.
        is_a_node = deeper.may_start_siblings and deeper.launcher not in self._outside
        return (is_a_node or deeper.world_size == 1) and not deeper.left_to_lightning

    def _is_seen(self, inner: Launcher, environ: Environ) -> bool:
        """RANK is no sign of an inner launcher where another sets it."""
        return not (
            inner._ranks_by_hand and any(each._sets_rank and _claims(each, environ) for each in self.all().values())
        )

    def _is_an_environments_name(self, name: str) -> bool:
        """An outside environment class keeps its name if that becomes one of our launchers'."""
        entries = self._installed.outside[plugins.ENVIRONMENTS]
        return not self.is_outside(name) and any(entry.name.lower() == name for entry in entries)

    def _load(self) -> None:
        # Our own are found by their files as well: there may be no metadata, or that of an older editable install.
        found = {name: cls() for name, cls in plugins.own_classes(__package__, Launcher).items()}
        entries = self._installed.entries[plugins.LAUNCHERS]
        self._outside = {}
        for entry in sorted(entries, key=plugins.is_ours, reverse=True):
            name = entry.name.lower()
            launcher = self._installed.load(entry, "Launcher", functools.partial(_instantiate, name))
            # Of two with one name, the outside one wins, unless only the other claims this process.
            is_rival = name in found and not plugins.is_ours(entry)
            if launcher is not None and not (is_rival and _claims(found[name]) and not _claims(launcher)):
                found[name] = launcher
                if not plugins.is_ours(entry):
                    self._outside[name] = entry
        self._by_name = dict(sorted(found.items(), key=lambda pair: (-pair[1].depth, pair[0])))
        self._by_depth = [[*peers] for _, peers in itertools.groupby(self._by_name.items(), lambda pair: pair[1].depth)]
        self._settled = all(map(self._installed.is_settled, entries))

    def _blame(self, name: str, error: Exception) -> None:
        """A launcher that fails even without variables is broken. Otherwise the launch is its own, and is broken."""
        claims_selectively = False
        with contextlib.suppress(Exception):
            claims_selectively = self.all()[name].read({}) is None
        if claims_selectively or not self.is_outside(name):
            plugin = (
                f" If they are right, the fault is in {self._outside[name].value}." if self.is_outside(name) else ""
            )
            raise LaunchError(
                f"The launcher {name!r} could not read this process's variables: {error!r}.\n"
                f"Do not unset or override them. If {name} did not start this process, unset them all.{plugin}"
            ) from error
        self._installed.discard(self._outside.pop(name), error)
        self._settled = False


def _are_strays(launcher: Launcher, environ: Environ) -> bool:
    """Going on alone is wrong only if there are other processes."""
    if launcher._size_variable is None:
        return False
    size = variables.text(environ, launcher._size_variable) or ""
    if size.lstrip("+-").isdecimal():
        return size.lstrip("+0") in ("", "1") or size.startswith("-")
    # With no size, a later rank is evidence enough. RANK alone means too many things, unless an address goes with it.
    rank = variables.text(environ, launcher._rank_variable or "") or "0"
    is_later = rank.isdecimal() and rank.lstrip("0") != ""
    return not is_later or (launcher._ranks_by_hand and variables.text(environ, "MASTER_ADDR") is None)


def _if_valid(read: Callable[[Environ], T], environ: Environ) -> T | None:
    """A bad value is reported by the rendezvous, if there is one."""
    try:
        return read(environ)
    except LaunchError:
        return None


def _claims(launcher: Launcher, environ: Environ = os.environ) -> bool:
    try:
        return launcher.read(environ) is not None
    except Exception:
        return True


def _instantiate(name: str, cls: type[Launcher]) -> Launcher:
    launcher = cls()
    if name in settings.MODES:
        raise ValueError(f"its name is taken by LIGHTNING_ENVS={name}")
    if cls.read is Launcher.read:
        raise TypeError("it does not define read()")
    if not isinstance(launcher.depth, int):
        raise TypeError(f"its depth is {launcher.depth!r}, not a whole number")
    if not isinstance(launcher.shown_variables, tuple | list):
        raise TypeError(f"its shown_variables is {launcher.shown_variables!r}, not a tuple of names")
    return launcher


def _check_place(launch: object) -> None:
    if not isinstance(launch, Launch):
        raise TypeError(f"read() returned {launch!r:.100}, not a Launch")
    if launch.main_address and not variables.is_host(launch.main_address):
        raise ValueError(f"main_address={launch.main_address!r} is not one host name or IP address")
    if launch.main_port is not None and launch.main_port not in range(1, 2**16):
        raise ValueError(f"main_port={launch.main_port!r} is not a whole number from 1 to 65535")
