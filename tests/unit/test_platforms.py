"""Each platform's variables, as its contract gives them, and its files as people really write them."""

import json
import os
import socket
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.plugins import environments

import lightning_envs
from lightning_envs import LaunchError
from lightning_envs.core.deadline import Deadline
from lightning_envs.launchers import blaunch, hostfile, sagemaker
from lightning_envs.launchers.detection import NO_LAUNCHER
from lightning_envs.rendezvous import bootstrap
from lightning_envs.session import session
from tests.unit import platforms
from tests.unit.environs import batch, detect, enter, hydra, openmpi, preset, srun, torchrun, without
from tests.unit.platforms import POD


@pytest.fixture
def be(monkeypatch, tmp_path):
    """Take the host name of one of a platform's processes, and return its variables."""

    def be(name, rank=1):
        host, environ = platforms.ALL[name](tmp_path)[rank]
        monkeypatch.setattr(socket, "gethostname", lambda: f"{host}.example")
        monkeypatch.setattr(blaunch.Blaunch, "_has_neighbour", name.endswith("a slot"))
        return environ

    return be


def launcher_of(name):
    return name.split()[0].rstrip(",")


@pytest.mark.parametrize("name", platforms.ALL)
def test_every_process_knows_its_place(be, name, tmp_path):
    hosts = [host for host, _ in platforms.ALL[name](tmp_path)]
    launches = [detect(be(name, rank)) for rank in range(len(hosts))]
    assert [(each.rank, each.world_size) for each in launches] == [(rank, len(hosts)) for rank in range(len(hosts))]
    assert len({(host, each.local_rank) for host, each in zip(hosts, launches, strict=True)}) == len(hosts)
    assert {(each.reader or each.launcher, each.identity) for each in launches} == {
        (launcher_of(name), launches[0].identity)
    }


@pytest.mark.parametrize("name", platforms.ALL)
def test_it_can_be_insisted_on(be, name):
    mode = {"LIGHTNING_ENVS": launcher_of(name).upper()}
    assert detect({**be(name), **mode}).launcher == launcher_of(name)
    with pytest.raises(LaunchError, match="did not start this process"):
        detect(mode)


@pytest.mark.parametrize("name", [name for name in platforms.ALL if name not in ("deepspeed", "lsf")])
def test_the_innermost_launcher_decides(be, name):
    assert detect({**be(name), **torchrun()}).launcher == "torchelastic"
    assert detect({**be(name), **openmpi()}).launcher == "openmpi"


@pytest.mark.parametrize("name", ["awsbatch", "kubeflow trainer", "sagemaker", "skypilot", "vertex", "volcano"])
def test_ranks_by_hand_and_lightnings_recipe_work_as_before(be, name):
    by_hand = detect({**be(name), **preset(5, 8, LOCAL_RANK=1)})
    assert (by_hand.launcher, by_hand.rank, by_hand.world_size) == ("preset", 5, 8)
    assert detect({**be(name), "NODE_RANK": "1", "MASTER_ADDR": "gpu09"}).left_to_lightning


@pytest.mark.parametrize("name", ["azureml, a process a rank", "deepspeed", "kubeflow pytorchjob"])
def test_launches_of_release_0_1_keep_their_name_and_class(be, name):
    enter(be(name))
    assert (lightning_envs.current().launcher, lightning_envs.PresetEnvironment.detect()) == ("preset", True)


def test_intel_mpi_keeps_its_name_too():
    launch = detect(hydra(I_MPI_HYDRA_UUID="5f2d"))
    assert (launch.launcher, launch.reader) == ("mpich", "intelmpi")


def test_lightning_takes_jsruns_class_for_its_own(be):
    enter({**be("lsf"), "JSM_NAMESPACE_LOCAL_SIZE": "3"})
    assert isinstance(pl.Trainer(logger=False).strategy.cluster_environment, environments.LSFEnvironment)


@pytest.mark.parametrize(("name", "stock"), [("lsf", "LSFEnvironment"), ("kubeflow pytorchjob", "KubeflowEnvironment")])
def test_lightnings_own_class_is_used_if_it_is_passed(be, name, stock, monkeypatch):
    enter(be(name))
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu09")
    environment = getattr(environments, stock)()
    trainer = pl.Trainer(plugins=[environment], num_nodes=2, devices=1, strategy="ddp", logger=False)
    assert (trainer.strategy.cluster_environment, trainer.global_rank) == (environment, 1)


@pytest.mark.parametrize("name", ["awsbatch", "kubeflow trainer", "sagemaker", "skypilot", "vertex", "volcano"])
def test_a_stray_local_rank_splits_no_job(be, name):
    assert detect({**be(name), "LOCAL_RANK": "0"}).world_size == 2


def test_slurms_imitation_of_pals_is_no_launch():
    imitation = {"PALS_RANKID": "0", "PALS_LOCAL_RANKID": "0", "PALS_APID": "77.0", "PMI_SIZE": "4"}
    for slurm in (srun(SLURM_JOB_NAME="interactive"), srun(SLURM_PTY_PORT="4000")):
        assert detect({**slurm, **imitation}) == detect(slurm)


INDEX = {**POD, "JOB_COMPLETION_INDEX": "3"}


@pytest.mark.parametrize(
    "environ",
    [
        INDEX,
        {**INDEX, "WORLD_SIZE": "4"},
        {**INDEX, "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"},
        {**INDEX, "WORLD_SIZE": "4", "MASTER_ADDR": "sweep-3.sweep", "HOSTNAME": "sweep-3"},
        {**POD, "VC_TASK_INDEX": "3"},
        {**POD, "VC_TASK_INDEX": "0", "VC_MPIMASTER_HOSTS": "a-mpimaster-0", "VC_MPIWORKER_HOSTS": "a-mpiworker-0"},
        {"AWS_BATCH_JOB_ID": "a:3", "AWS_BATCH_JOB_ARRAY_INDEX": "3"},
        {"PBS_JOBID": "1[3].server", "PBS_ARRAY_INDEX": "3", "PBS_NODEFILE": "missing"},
        {"LSB_JOBID": "1", "LSB_JOBINDEX": "3", "LSB_MCPU_HOSTS": "a 1 b 1"},
        {"SKYPILOT_NUM_NODES": "2"},
        {"CLUSTER_SPEC": "someone else's"},
        {"PET_NNODES": "2", "PET_NODE_RANK": "1"},
    ],
)
def test_an_index_or_a_count_alone_is_no_launch(environ):
    assert detect(environ) is NO_LAUNCHER


def test_pals_is_imitated_by_slurm_and_flux_but_may_run_in_a_batch_script(be):
    pals = be("pals, by the node file")
    assert [detect({**pals, **outer}).launcher for outer in (srun(), be("flux"), batch())] == ["slurm", "flux", "pals"]


def test_skypilot_on_slurm(be):
    assert detect({**batch(), **be("skypilot")}).world_size == 2


def flux_route(be, taskmap, hostlist, rank=1):
    enter(be("flux", rank))
    Path("flux").write_text(f"#!/bin/sh\nif [ $1 = job ]; then {taskmap}; else {hostlist}; fi\n")
    launch = lightning_envs.current()
    return bootstrap.find_route(launch, session().launchers.of(launch), Deadline(1), listen=None)


@pytest.mark.parametrize("taskmap", ["exec sleep 60", "exit 1", "echo a b"])
def test_without_fluxs_task_map_the_first_hosts_are_searched(be, taskmap):
    assert flux_route(be, taskmap, "echo 'gpu[08-99]'").hosts == tuple(f"gpu{n:02}" for n in range(8, 16))


def test_fluxs_own_errors_are_passed_on_and_rank_zero_need_not_ask(be):
    failing = "echo no such job >&2; exit 1", "echo no broker >&2; exit 1"
    with pytest.raises(LaunchError, match=r"failed: no such job; .* failed: no broker\nSet MASTER_ADDR"):
        flux_route(be, *failing)
    assert flux_route(be, *failing, rank=0).hosts == (socket.gethostname(),)


def test_a_flux_batch_script_is_one_task():
    enter({"FLUX_ENCLOSING_ID": "ƒ3izcTrP"})
    with pytest.raises(LaunchError, match="put `flux run` before"):
        pl.Trainer(num_nodes=2)


def test_vertex_ais_evaluator_is_no_rank(be):
    spec = json.loads(be("vertex")["CLUSTER_SPEC"]) | {"task": {"type": "workerpool2", "index": 0}}
    assert detect({"CLUSTER_SPEC": json.dumps(spec), **preset(2, 3)}).world_size == 1


def test_sagemaker_without_its_toolkit(monkeypatch):
    monkeypatch.setattr(sagemaker, "RESOURCES", "resources")
    Path("resources").write_text(json.dumps({"current_host": "algo-2", "hosts": ["algo-1", "algo-10", "algo-2"]}))
    launch = detect({"TRAINING_JOB_NAME": "a"})
    assert (launch.rank, launch.world_size, launch.main_address) == (2, 3, "algo-1")
    Path("resources").write_text("{")
    with pytest.raises(LaunchError, match="The file resources"):
        detect({"TRAINING_JOB_NAME": "a"})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sagemaker", {"SM_HOSTS": "algo-1,algo-2"}, "SM_HOSTS=.* a JSON list"),
        ("sagemaker", {"SM_IS_HETERO": "true"}, "several instance groups"),
        ("skypilot", {"SKYPILOT_NODE_IPS": "10.77.0.11"}, "2 addresses"),
        ("vertex", {"CLUSTER_SPEC": '{"task": 1}'}, "CLUSTER_SPEC="),
        ("kubeflow trainer", {"PET_NODE_RANK": "", "PET_NNODES": "1:4"}, "elastic .*\n.*torchrun"),
        ("kubernetes", {"JOB_COMPLETION_INDEX": "2"}, "from 0 to 1"),
        ("volcano", {"VC_HELPER_HOSTS": "other"}, "none of Volcano's lists"),
        ("awsbatch", {"AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": ""}, "IPV4_ADDRESS is not set"),
        ("pals, by the node file", {"PMI_SIZE": ""}, "WORLD_SIZE is not set"),
        ("pals, by its own file", {"PALS_APINFO": "/missing"}, "/missing .PALS_APINFO. cannot be read"),
        ("blaunch, a task a host", {"LSB_MCPU_HOSTS": "gpu10 1 gpu09 1"}, "not the job's slot or host"),
        ("blaunch, a task a host", {"LSB_MCPU_HOSTS": "gpu10 x"}, "LSB_MCPU_HOSTS="),
    ],
)
def test_what_would_be_silently_wrong_is_refused(be, name, change, message):
    with pytest.raises(LaunchError, match=message):
        detect({**be(name), **change})


@pytest.mark.parametrize(
    "content", [b"", platforms.apinfo(("a", "b"))[:130], platforms.apinfo(("a",), 9), b"\xff" * 999]
)
def test_a_damaged_file_of_pals(be, content):
    environ = be("pals, by its own file")
    Path(environ["PALS_APINFO"]).write_bytes(content)
    with pytest.raises(LaunchError, match=environ["PALS_APINFO"]):
        detect(environ)


def test_blaunch_goes_by_a_size_that_is_set(be):
    first = be("blaunch, a task a slot", 0)
    assert [detect({**first, "WORLD_SIZE": size}).world_size for size in "23"] == [2, 3]
    assert detect(without(first, "LSF_PM_TASKID")) is NO_LAUNCHER


def slots(content):
    Path("hosts").write_bytes(content.encode())
    return hostfile.slots({"FILE": " hosts "}, "FILE")


@pytest.mark.parametrize(
    "content",
    [
        "a\na\nb\n",
        "\ufeff# the hosts\r\n\r\n a \r\na\t# again\r\nb",
        "a slots=2\nb slots = 1 max_slots=8\n",
        "a max-slots=8 slots=2\nb ifhn=b-ib\n",
        "a:2\nb:1\n",
        "a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n",
        "a\nA.cluster.example\nb\n",
    ],
)
def test_host_files_as_they_are_written(content):
    assert slots(content) == ["a", "a", "b"]


def test_addresses_are_not_shortened():
    assert slots("10.0.0.1\n10.0.0.2:2") == ["10.0.0.1", "10.0.0.2", "10.0.0.2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", "names no host"),
        ("a\nb; reboot\n", "line 2"),
        ("a slots=many", "line 1"),
        ("a b", "line 1"),
        ("\0\0", "line 1"),
        ("a slots=9999999", "more than"),
    ],
)
def test_a_bad_host_file_is_named(content, message):
    with pytest.raises(LaunchError, match=f"The file hosts .FILE. .*{message}"):
        slots(content)


def test_a_host_file_that_is_missing_or_too_large():
    with pytest.raises(LaunchError, match=r"hosts \(FILE\) cannot be read"):
        hostfile.slots({"FILE": "hosts"}, "FILE")
    Path("hosts").touch()
    os.truncate("hosts", 2**30)
    with pytest.raises(LaunchError, match="larger than 32 MiB"):
        hostfile.slots({"FILE": "hosts"}, "FILE")
