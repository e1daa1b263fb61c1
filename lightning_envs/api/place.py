"""This process's place in its job."""

from lightning_envs.api import guarding
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.runs import membership
from lightning_envs.session import session

_GUIDE = "Its package should register a lightning_envs.Launcher."


def current() -> Launch:
    """Describe this process's place in its job; with no launcher it is rank 0 of 1.

    Raises:
        LaunchError: If a launcher is present but its variables are broken or incomplete.
    """
    guarding.expect_a_warning()
    if membership.recall() is not None or not session().registered.entries():
        return session().launch()
    described = _describe()
    if described is not None and described.world_size > 1:
        return described
    # Some classes learn the size from the Trainer, and say 1 until then.
    launch = _without_registered(session().launch())
    return described if described is not None and launch.world_size == 1 else launch


def launch_to_join() -> Launch:
    """The launch whose ranks can meet. An environment class alone does not tell enough for that."""
    guarding.expect_a_warning()
    launch = session().detect_for_all(session().launch)
    if membership.recall() is None and session().registered.entries():
        described = _describe()
        if described is None:
            return _without_registered(launch)
        if described.world_size not in (1, launch.world_size):
            session().warn_once(
                f"The environment {described.launcher!r} has {described.world_size} ranks, but share(), run_id() and "
                f"init_process_group() see {launch.world_size} until a Trainer has joined them. {_GUIDE}"
            )
    return launch


def _describe() -> Launch | None:
    try:
        return session().registered.describe()
    except LaunchError:
        raise
    except Exception as error:
        session().warn_once(f"A registered environment cannot tell this process's rank ({error!r}). {_GUIDE}")
        return None


def _without_registered(launch: Launch) -> Launch:
    registered = session().registered
    if launch.world_size == 1 and not registered.can_be_asked() and session().launchers.mode() != "independent":
        session().warn_once(
            f"This process is taken for rank 0 of 1, but the environment {registered.entries()[0].name!r} may know "
            f"better, and cannot be asked before Lightning is imported. {_GUIDE}"
        )
    return launch
