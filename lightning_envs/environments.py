"""Where release 0.1 kept the classes. Pickles name them by this path, in a model's saved arguments for one."""

import sys

from lightning_envs.integration import base_environment, environments, hook
from lightning_envs.integration.environments import *  # noqa: F403

hook.install_with_environments()
sys.modules[f"{__name__}.base"], sys.modules[f"{__name__}.classes"] = base_environment, environments
