"""What depends on the order of imports, each in a new interpreter."""

import pytest

from tests.unit.environs import enter, openmpi, srun

BUILD = "import pytorch_lightning as pl; print(pl.utilities.rank_zero_only.rank, pl.Trainer().world_size)"


@pytest.mark.parametrize(
    "first",
    [
        "pass",
        "import torch",
        "import lightning",
        "import lightning_fabric.utilities.rank_zero",
        "from lightning_envs import OpenMPIEnvironment",
    ],
)
def test_any_order_of_imports(python, first):
    enter(openmpi(RANK="", LOCAL_RANK=" "))
    assert python(f"{first}\n{BUILD}; pl.seed_everything(0)").stdout.split() == ["1", "2"]


@pytest.mark.parametrize("arm", ["lightning_envs.install()", "lightning_envs.PresetEnvironment"])
def test_armed_by_hand_after_lightning_is_imported(python, arm):
    enter(openmpi(TORCH_DEVICE_BACKEND_AUTOLOAD=0))
    assert python(f"import pytorch_lightning, lightning_envs; {arm}; {BUILD}").stdout.split() == ["1", "2"]


def test_warns_if_the_hook_never_ran(python):
    enter(srun((1, 1), SLURM_NTASKS_PER_NODE=1, TORCH_DEVICE_BACKEND_AUTOLOAD=0))
    assert "the hook of lightning_envs never ran" in python(BUILD).stderr


def test_the_recipe_gets_its_early_rank(python):
    enter({"NODE_RANK": "1"})
    assert python("import pytorch_lightning as pl; print(pl.utilities.rank_zero_only.rank)").stdout.strip() == "1"


def test_importing_torch_loads_only_the_hook_and_never_fails(python):
    enter({"LIGHTNING_ENVS": "nonsense", "RANK": "x"})
    done = python(
        "import sys, torch; print(*sorted(m for m in sys.modules if 'lightning' in m and 'editable' not in m))"
    )
    assert done.stdout.split() == ["lightning_envs", "lightning_envs.integration", "lightning_envs.integration.hook"]
    assert "lightning" not in done.stderr


def test_a_bad_rank_is_reported_by_the_trainer_not_the_import(python):
    enter({"WORLD_SIZE": "2"})
    enter({"RANK": "x"})
    source = "import pytorch_lightning as pl\ntry: pl.Trainer()\nexcept RuntimeError as error: print(error)"
    assert "RANK='x' is not valid" in python(source).stdout


def test_off_leaves_lightning_untouched(python):
    enter(openmpi(LIGHTNING_ENVS="off"))
    source = """
import sys, pytorch_lightning as pl
print(pl.utilities.rank_zero_only.rank, "lightning_envs.session" in sys.modules)
"""
    assert python(source).stdout.split() == ["0", "False"]


def test_light_helpers_import_neither_torch_nor_lightning(python):
    source = """
import sys, lightning_envs as envs
envs.current(), envs.expand_hostlist("a"), envs.shard(), envs.share("a", int), envs.run_id()
print({"torch", "lightning", "pytorch_lightning", "lightning_fabric"} & set(sys.modules))
envs.init_process_group
print({"lightning", "pytorch_lightning", "lightning_fabric"} & set(sys.modules))
"""
    assert python(source).stdout.split() == ["set()", "set()"]


def test_an_unknown_lightning_is_left_as_it_is(python):
    enter(srun((1, 1), rank=1, SLURM_NTASKS_PER_NODE=1, TORCH_DEVICE_BACKEND_AUTOLOAD=0))
    source = f"""
import lightning_envs, pytorch_lightning
from lightning_fabric.connector import _Connector
del _Connector._lazy_init_strategy
lightning_envs.install()
{BUILD}; pl.Trainer()
"""
    done = python(source)
    assert done.stdout.split() == ["1", "1"]
    assert done.stderr.count("does not know this release of Lightning") == 1
    assert "_lazy_init_strategy is gone" in done.stderr
