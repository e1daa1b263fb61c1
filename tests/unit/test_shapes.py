"""Each row of the shape table, through the real connectors. GPU counts are mocked."""

import inspect
import warnings
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy
from pytorch_lightning.utilities import rank_zero_only

import lightning_envs
from lightning_envs import LaunchError
from lightning_envs.cli.doctor import findings
from lightning_envs.integration import joining, patches, shape
from lightning_envs.launchers.detection import Launchers
from tests.unit.environs import batch, detect, enter, hydra, openmpi, preset, srun, torchrun


def shape_of(runner):
    strategy = runner.strategy
    return runner.global_rank, runner.world_size, strategy.num_nodes, strategy.num_processes


def starts_siblings(runner):
    return not runner.strategy.cluster_environment.creates_processes_externally


ONE_TASK = [batch(), srun((1,)), srun(SLURM_PTY_PORT=1)]


@pytest.mark.parametrize("environ", ONE_TASK)
def test_row_1_one_task_cannot_make_several_nodes(build, environ):
    enter(environ)
    with pytest.raises(LaunchError, match=r"(?s)num_nodes=2.*srun --nodes=2"):
        build(num_nodes=2)


@pytest.mark.parametrize("environ", ONE_TASK)
def test_row_2_lightning_starts_its_own_processes(build, environ):
    enter(environ)
    assert build().world_size == 1
    runner = build(devices=3)
    assert (shape_of(runner), starts_siblings(runner)) == ((0, 3, 1, 3), True)


def test_row_2_spawn_is_lightnings_own(build):
    enter(batch())
    assert type(build(devices=2, strategy="ddp_spawn").strategy.cluster_environment).__name__ == "LightningEnvironment"


def test_row_3_one_device_stays_alone_with_one_warning(build):
    enter(srun((2,), SLURM_NTASKS_PER_NODE=None))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [build(devices=devices).world_size for devices in (1, "1")] == [1, 1]
    assert sum("LIGHTNING_ENVS=independent" in str(warning.message) for warning in caught) == 1


def test_row_3_leaves_rank_zero_only_alone():
    enter(srun(rank=1))
    rank_zero_only.rank = 1
    assert pl.Trainer(devices=1).global_rank == 0
    assert rank_zero_only.rank == 1


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork", "ddp_notebook"])
def test_row_4_spawn_is_refused(build, strategy):
    enter(srun())
    with pytest.raises(LaunchError, match=r'strategy="ddp"'):
        build(strategy=strategy)


@pytest.mark.parametrize("devices", [1, "auto"])
@pytest.mark.parametrize(
    ("environ", "stock"),
    [(srun((1, 1), 1, SLURM_NTASKS_PER_NODE=1), "SLURMEnvironment"), (torchrun(1, 2, 0, 1), "TorchElasticEnvironment")],
)
def test_row_4_one_spawned_child_a_node_is_left_to_lightning(build, environ, stock, devices):
    enter(environ)
    runner = build(strategy="ddp_spawn", devices=devices, num_nodes=2)
    assert (type(runner.strategy.cluster_environment).__name__, runner.world_size) == (stock, 2)


@pytest.mark.parametrize(("environ", "devices"), [(srun((1, 1)), 2), ({**batch(), **openmpi(1, 2, 0, 1)}, 1)])
def test_row_4_spawn_is_refused_where_stock_would_repeat_a_rank(build, environ, devices):
    enter(environ)
    with pytest.raises(LaunchError, match=r'strategy="ddp"'):
        build(strategy="ddp_spawn", devices=devices, num_nodes=2)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
@pytest.mark.parametrize("environ", [srun((2, 1)), srun((2, 1), rank=2), torchrun(0, 3, 0, 2, 0)])
def test_row_5_uneven_nodes_need_ddp(build, mock_gpus, strategy, environ):
    mock_gpus(2)
    enter(environ)
    with pytest.raises(LaunchError, match="same number on every node"):
        build(strategy=strategy)


def test_row_5_model_parallel():
    if not hasattr(pl.strategies, "ModelParallelStrategy"):
        pytest.skip("added in Lightning 2.3")
    enter(srun((2, 1)))
    with pytest.raises(LaunchError, match="model parallel"):
        pl.Trainer(strategy=pl.strategies.ModelParallelStrategy())


@pytest.mark.parametrize("environ", [srun((1, 1), rank=1), preset(1, 2)])
@pytest.mark.parametrize(("visible", "said"), [(0, {"devices": 4}), (4, {}), (8, {"devices": 4, "num_nodes": 2})])
def test_row_6_each_task_starts_its_siblings(build, mock_gpus, environ, visible, said):
    mock_gpus(visible)
    enter(environ)
    runner = build(**said)
    assert (shape_of(runner), starts_siblings(runner), runner.node_rank) == ((4, 8, 2, 4), True, 1)


@pytest.mark.parametrize("environ", [batch(), srun((1, 1))])
def test_submitit_cannot_start_siblings(environ):
    enter({**environ, "SUBMITIT_EXECUTOR": "slurm"})
    with pytest.raises(LaunchError, match="tasks_per_node=2"):
        pl.Trainer(devices=2)


@pytest.mark.parametrize("environ", [srun(rank=3), torchrun(), preset(3, 4, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2)])
@pytest.mark.parametrize("said", [{}, {"devices": 2}, {"num_nodes": 2}, {"devices": "2", "strategy": "ddp"}])
def test_row_7_the_rest_is_filled_in(build, environ, said):
    enter(environ)
    runner = build(**said)
    assert (shape_of(runner), starts_siblings(runner), runner.node_rank) == ((3, 4, 2, 2), False, 1)
    assert type(runner.strategy).__name__ == "DDPStrategy"


@pytest.mark.parametrize("environ", [openmpi(), hydra()])
def test_row_7_on_one_host_needs_no_mpi(build, environ):
    enter(environ)
    assert shape_of(build()) == (1, 2, 1, 2)


def test_row_7_the_sampler_counts_the_world(build):
    enter(srun((3, 1), rank=3))
    assert build().strategy.distributed_sampler_kwargs == {"num_replicas": 4, "rank": 3}


@pytest.mark.parametrize(
    ("environ", "said", "message"),
    [
        (srun(), {"num_nodes": 3}, r"(?s)4 tasks on 2 nodes.*num_nodes=3.*Remove num_nodes.*srun --nodes=3"),
        (srun(), {"devices": 3}, r"(?s)2 of them on this node.*devices=3.*Remove devices.*--ntasks-per-node=3"),
        (srun(), {"devices": 1, "strategy": "ddp"}, "devices=1"),
        (srun((2, 1), rank=2), {"devices": 2}, "1 of them on this node"),
        (torchrun(1, 2, 0, 1), {"devices": 2}, "--nproc-per-node=2"),
        (preset(1, 2, LOCAL_RANK=0, LOCAL_WORLD_SIZE=1), {"devices": 2}, "devices=2"),
        (preset(3, 4, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2), {"num_nodes": 4}, "num_nodes=4"),
    ],
)
def test_row_8_contradictions(build, environ, said, message):
    enter(environ)
    with pytest.raises(LaunchError, match=message):
        build(**said)


@pytest.mark.parametrize(
    ("said", "inferred"),
    [
        ({}, True),
        ({"devices": 2}, True),
        ({"devices": 2, "num_nodes": 2}, False),
        ({"strategy": shape.Strategy.DDP}, False),
    ],
)
def test_only_inferred_ddp_is_checked_for_a_sweep(said, inferred):
    assert shape.decide(detect(srun()), lightning_envs.Launcher(), shape.Request(**said)).inferred is inferred


BOUND = {"SLURMD_TRES_BIND": "gpu:per_task:1", "SLURM_GPUS_ON_NODE": 4}


@pytest.mark.parametrize(
    ("visible", "variables", "said", "index"),
    [
        (4, {}, {}, 3),
        (8, {}, {}, 3),
        (8, {}, {"devices": [4, 5, 6, 7]}, 7),
        (1, {"CUDA_VISIBLE_DEVICES": "3", **BOUND}, {}, 0),
        (1, {"CUDA_VISIBLE_DEVICES": "0", **BOUND}, {"devices": 4, "strategy": "ddp"}, 0),
        (1, {"CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"}, {}, 0),
        (1, {"CUDA_VISIBLE_DEVICES": "MIG-GPU-8932f937/1/0", "SLURM_GPUS_ON_NODE": 4}, {}, 0),
        (1, {"ROCR_VISIBLE_DEVICES": "3"}, {}, 0),
        (1, {"HIP_VISIBLE_DEVICES": "3"}, {}, 0),
        (2, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPU_BIND": "closest"}, {}, 1),
    ],
)
def test_gpu_binding(build, monkeypatch, mock_gpus, visible, variables, said, index):
    mock_gpus(visible)
    enter(srun((4,), rank=3, **variables))
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    runner = build(**said)
    assert (runner.strategy.root_device, runner.local_rank) == (torch.device("cuda", index), 3)
    assert runner.strategy.distributed_sampler_kwargs["num_replicas"] == 4


@pytest.mark.parametrize(
    ("visible", "variables"),
    [
        (2, {}),
        (1, {}),
        (2, {"CUDA_VISIBLE_DEVICES": "0,1"}),
        (1, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": 1}),
    ],
)
def test_more_tasks_than_gpus(build, mock_gpus, visible, variables):
    mock_gpus(visible)
    enter(srun((4,), **variables))
    with pytest.raises(LaunchError, match=f"4 processes, but has only {visible} GPU"):
        build()


def test_gloo_may_share_a_gpu(mock_gpus):
    mock_gpus(1)
    enter(srun((2,), rank=1))
    assert pl.Trainer(strategy=DDPStrategy(process_group_backend="gloo")).strategy.root_device.index == 0


def test_deepspeed_needs_all_gpus_visible(mock_gpus):
    mock_gpus(1)
    enter(srun((4,), CUDA_VISIBLE_DEVICES=0, **BOUND))
    with pytest.raises(LaunchError, match="--gpus-per-node"):
        pl.Trainer(strategy="deepspeed")


@pytest.mark.parametrize("strategy", ["HYBRID_SHARD", "FULL_SHARD"])
def test_hybrid_sharding_gets_the_nodes_as_its_mesh(mock_gpus, monkeypatch, strategy):
    if "device_mesh" not in inspect.signature(FSDPStrategy).parameters:
        pytest.skip("this Lightning takes no mesh")
    mock_gpus(1)
    enter(srun((4, 4), rank=5, CUDA_VISIBLE_DEVICES=0, **BOUND))
    fsdp = pl.Trainer(strategy=FSDPStrategy(sharding_strategy=strategy, auto_wrap_policy={torch.nn.Linear})).strategy
    held = SimpleNamespace(launch=lightning_envs.current(), ask=lambda *_: 0)
    monkeypatch.setattr(fsdp.cluster_environment, "_meet", lambda: held)
    joining.correct_shape(fsdp, patches.arrangement_of(fsdp))
    assert fsdp.kwargs.get("device_mesh") == ((2, 4) if strategy == "HYBRID_SHARD" else None)


def test_a_mac_has_one_device_so_each_task_stays_alone(monkeypatch):
    monkeypatch.setattr(pl.accelerators.MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning_fabric.accelerators.mps.MPSAccelerator.is_available", staticmethod(lambda: True))
    enter(srun((2,)))
    with pytest.warns(UserWarning, match='pass accelerator="cpu"'):
        trainer = pl.Trainer()
    assert (trainer.world_size, trainer.strategy.root_device.type) == (1, "mps")
    assert pl.Trainer(accelerator="cpu").world_size == 2


def test_doctor_warns_of_tasks_that_cannot_see_their_peers_gpus():
    rank = {"node_rank": 0, "host": "gpu08", "cpus": 8, "cores": 8, "host_cpus": 8, "versions": {}}
    ranks = [{**rank, "rank": n, "name_is_loopback": False, "hook_loaded": True} for n in range(2)]
    assert findings.warnings([{**each, "visible_gpus": 2} for each in ranks]) == []
    (warning,) = findings.warnings([{**each, "visible_gpus": 1} for each in ranks])
    assert "NCCL_P2P_DISABLE=1" in warning


def test_a_passed_environment_asks_for_one_job():
    enter(srun((1, 1), rank=1))
    assert pl.Trainer(devices=1, plugins=[lightning_envs.SlurmNodelistEnvironment()]).world_size == 2


def test_launchers_are_asked_again_only_once_a_variable_has_changed(build, monkeypatch):
    asked, detect = [], Launchers.detect
    monkeypatch.setattr(Launchers, "detect", lambda *each: asked.append(1) or detect(*each))
    build()
    asked.clear()
    assert (build().world_size, asked) == (1, [])
    enter(srun())
    assert build().world_size == 4
