"""This process's place in its job."""

from lightning_envs.core.launch import Launch
from lightning_envs.runs import membership
from lightning_envs.session import session

_GUIDE = "Its package should register a lightning_envs.Launcher."


def current() -> Launch:
    """Describe this process's place in its job; with no launcher it is rank 0 of 1.

    Raises:
        LaunchError: If a launcher is present but its variables are broken or incomplete.
    """
    if membership.recall() is None and session().registered.entries():
        return session().registered.describe() or _without_registered(session().launch())
    return session().launch()


def launch_to_join() -> Launch:
    """The launch whose ranks can meet. An environment class alone does not tell enough for that."""
    launch = session().detect_for_all(session().launch)
    if membership.recall() is None and session().registered.entries():
        described = session().registered.describe()
        if described is None:
            return _without_registered(launch)
        if described.world_size != launch.world_size:
            session().warn_once(
                f"The environment {described.launcher!r} has {described.world_size} ranks, but share(), run_id() and "
                f"init_process_group() see {launch.world_size} until a Trainer has joined them. {_GUIDE}"
            )
    return launch


def _without_registered(launch: Launch) -> Launch:
    registered = session().registered
    if launch.world_size == 1 and not registered.can_be_asked() and session().launchers.mode() != "independent":
        session().warn_once(
            f"This process is taken for rank 0 of 1, but the environment {registered.entries()[0].name!r} may know "
            f"better, and cannot be asked before Lightning is imported. {_GUIDE}"
        )
    return launch
