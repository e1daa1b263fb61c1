"""A SageMaker training job with no `distribution`."""

import os

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import hostfile, nodes
from lightning_envs.launchers.base import Launcher

RESOURCES = "/opt/ml/input/config/resourceconfig.json"


class SageMaker(Launcher):
    depth = 2
    command = "SageMaker"
    nodes_option = "`instance_count={}`"
    shown_variables = ("SM_HOSTS", "SM_CURRENT_HOST")
    _evidence = "SageMaker lists the job's hosts"
    _task_variables = _variable_prefixes = ()

    def read(self, environ: Environ) -> Launch | None:
        if variables.text(environ, "SM_HOSTS") and variables.text(environ, "SM_CURRENT_HOST"):
            hosts, own = nodes.parse_json(environ["SM_HOSTS"]), environ["SM_CURRENT_HOST"].strip()
            if not nodes.are_hosts(hosts) or own not in hosts:
                raise variables.invalid(
                    environ, "SM_HOSTS", f"a JSON list of hosts, with SM_CURRENT_HOST ({own}) in it"
                )
            is_mixed = environ.get("SM_IS_HETERO", "").strip().lower() == "true"
        elif variables.text(environ, "TRAINING_JOB_NAME") and os.path.exists(RESOURCES):
            hosts, own, is_mixed = _read_resources()
        else:
            return None
        if is_mixed and len(hosts) > 1:
            raise LaunchError(
                "This SageMaker job has several instance groups, and does not tell which of them train.\n"
                "Give it a `distribution` for those that do. If one instance trains, set LIGHTNING_ENVS=independent."
            )
        hosts = nodes.main_first(environ, hosts)
        port = variables.main_port(environ, "SM_MASTER_PORT")
        identity = variables.text(environ, "TRAINING_JOB_NAME") or "job"
        return nodes.describe(environ, hosts.index(own), len(hosts), hosts[0], port, identity)


def _read_resources() -> tuple[list[str], str, bool]:
    """An image without SageMaker's toolkit has only this file."""
    config = nodes.parse_json(hostfile.read_bytes(RESOURCES, "SageMaker's"))
    if not (isinstance(config, dict) and nodes.are_hosts(config.get("hosts"))) or (
        config.get("current_host") not in config["hosts"]
    ):
        raise hostfile.malformed(RESOURCES, "SageMaker's", "has no `hosts` with the `current_host` among them")
    groups = config.get("instance_groups")
    return config["hosts"], config["current_host"], isinstance(groups, list) and len(groups) > 1
