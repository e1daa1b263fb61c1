"""Bagua's two launchers: `bagua.distributed.launch`, and `bagua.distributed.run`, which wraps torchelastic."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import preset, torchelastic
from lightning_envs.launchers.base import Launcher

# Users export single settings of Bagua's themselves; its launchers set them all, and a rank.
_SETTINGS = ("BAGUA_DEFAULT_BUCKET_SIZE", "BAGUA_AUTOTUNE", "BAGUA_AUTOTUNE_MAX_SAMPLES")


class Bagua(Launcher):
    depth = 70
    command = "Bagua"
    nodes_option = "`--nnodes={}`"
    tasks_option = "`--nproc_per_node={}`"
    shown_variables = ("BAGUA_SERVICE_PORT",)
    _evidence = "BAGUA_SERVICE_PORT and Bagua's other variables are set"
    _size_variable = "WORLD_SIZE"
    _task_variables = ("BAGUA_SERVICE_PORT",)
    _variable_prefixes = ()
    _starts_sweeps = False
    _changes_status = True

    def read(self, environ: Environ) -> Launch | None:
        if not variables.text(environ, "BAGUA_SERVICE_PORT") or not all(
            any(variables.text(environ, name) for name in names) for names in (_SETTINGS, ("RANK", "LOCAL_RANK"))
        ):
            return None
        launch = torchelastic.TorchElastic().read(environ)
        if launch is None:
            node = "GROUP_RANK" if variables.text(environ, "GROUP_RANK") else "NODE_RANK"
            names = (*preset.COMPLETE_SET, "LOCAL_RANK", "LOCAL_WORLD_SIZE", node)
            variables.require(environ, names, "Bagua started this process", "Do not unset the launcher's variables.")
            launch = preset.describe(environ)
        return launch


def service_port(environ: Environ) -> int:
    """Bagua takes -1 to mean that it should pick a port."""
    variables.require(environ, ("BAGUA_SERVICE_PORT",), "Bagua's service port was asked for", "Launch with Bagua.")
    return variables.required_integer(environ, "BAGUA_SERVICE_PORT", -1, 65535)
