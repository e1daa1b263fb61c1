"""A fit in this process under each scheduler's variables. Their commands are stand-ins with the documented output."""

import importlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lightning_envs
from lightning_envs.cli.doctor import job as prospects
from lightning_envs.core import settings
from lightning_envs.runs import attempts
from lightning_envs.session import session
from tests import plugins
from tests.cluster.harness import ROOT
from tests.conftest import forget_everything
from tests.resumes.test_stopping import Model, requeues, train
from tests.unit.environs import batch, enter, torchrun
from tests.unit.platforms import POD

pytestmark = pytest.mark.filterwarnings("ignore")

PBS = {"PBS_JOBID": "3141[7].server"}
LSF = {"LSB_JOBID": "4711", "LSB_JOBINDEX": "2", "LSB_JOBFILENAME": "/home/.lsbatch/1700000000.4711.2"}
GRID_ENGINE = {"SGE_ROOT": "/sge", "JOB_ID": "17", "SGE_TASK_ID": "undefined", "RESTARTED": "0"}
FLUX = {"FLUX_ENCLOSING_ID": "ƒ3izcTrP"}
KUBERNETES = {**POD, "JOB_COMPLETION_INDEX": "3", "HOSTNAME": "sweep-3"}
BATCH = {"AWS_BATCH_JOB_ID": "7f3c9d10#0", "AWS_BATCH_JOB_ATTEMPT": "1"}
# The variables, those that change at a restart, the warning, and the exit status after it.
RESTARTING = {
    "pbs": (PBS, {}, signal.SIGUSR1, 1),
    "lsf": (LSF, {"LS_JOBPID": "9"}, signal.SIGUSR2, 99),
    "gridengine": (GRID_ENGINE, {"RESTARTED": "1"}, signal.SIGUSR2, 99),
    "kubernetes": (KUBERNETES, {}, signal.SIGTERM, 143),
    "sagemaker": ({"TRAINING_JOB_NAME": "a" * 63, "TRAINING_JOB_ARN": "arn"}, {}, signal.SIGTERM, 143),
    "vertex": ({"CLOUD_ML_JOB_ID": "510847"}, {}, signal.SIGUSR1, 138),
    "azureml": ({"AZUREML_RUN_ID": "calm/fig " * 20}, {}, signal.SIGTERM, 143),
    "awsbatch": (BATCH, {"AWS_BATCH_JOB_ATTEMPT": "2"}, signal.SIGUSR1, 138),
    "skypilot": ({"SKYPILOT_TASK_ID": "sky-managed-2026-01-31_mnist_1-0"}, {}, signal.SIGUSR1, 138),
}


@pytest.fixture(autouse=True)
def command(scontrol):
    """Outside Slurm. Makes a command that prints the given text."""
    for name in batch():
        del os.environ[name]

    def command(name, text=None):
        path = scontrol.with_name(name)
        path.write_text(f"#!/bin/sh\necho '{text}'" if text else '#!/bin/sh\necho "$@" >>requeues')
        path.chmod(0o755)

    return command


@pytest.fixture
def restart(monkeypatch):
    """The job's script ends, and another takes its place."""
    scripts = [subprocess.Popen(["/bin/sleep", "600"])]
    monkeypatch.setattr(attempts, "_first_process", lambda *_: attempts.Process(scripts[-1].pid))

    def end():
        forget_everything()
        scripts[-1].kill()
        scripts[-1].wait()

    def restart():
        end()
        scripts.append(subprocess.Popen(["/bin/sleep", "600"]))

    yield restart
    end()


def stop(number, step=3):
    with pytest.raises(SystemExit) as stopped:
        train(Model(signal_at=("train", step), number=number))
    return stopped.value.code


@pytest.mark.parametrize("name", RESTARTING)
def test_a_job_goes_on_after_its_restart(restart, name):
    environ, changes, number, status = RESTARTING[name]
    whole = train(Model())
    forget_everything()
    enter(environ)
    assert (stop(number), session().scheduler().name) == (status, name)
    assert settings.is_run_id(run_id := lightning_envs.run_id())
    restart()
    enter(changes)
    assert train(Model()).seen == whole.seen[3:]
    assert (session().job().attempt, lightning_envs.run_id()) == (1, run_id)


def test_a_second_launch_in_one_attempt_is_another_run(restart):
    enter(LSF)
    stop(signal.SIGUSR2)
    forget_everything()
    assert (len(train(Model()).seen), session().job().attempt) == (18, 0)


@pytest.mark.parametrize("is_asked", [True, False])
def test_so_is_one_whose_first_process_is_on_another_host(command, restart, is_asked):
    if is_asked:
        command("bjobs", time.strftime("%b %d %H:%M"))
    enter({**LSF, **({} if is_asked else {"LS_JOBPID": "8"})})
    stop(signal.SIGUSR2)
    restart()
    assert (len(train(Model()).seen), session().job().attempt) == (18, 0)


@pytest.mark.parametrize(
    "task",
    [
        lambda index: {**KUBERNETES, "JOB_COMPLETION_INDEX": index, "HOSTNAME": f"sweep-{index}"},
        lambda index: {**KUBERNETES, "JOB_COMPLETION_INDEX": index, "HOSTNAME": "node7"},
        lambda index: {"AWS_BATCH_JOB_ID": f"7f3c:{index}", "AWS_BATCH_JOB_ARRAY_INDEX": index},
    ],
)
def test_each_task_of_a_named_sweep_keeps_its_own_run(restart, task):
    enter({**task("0"), settings.RUN_ID: "uid"})
    stop(signal.SIGTERM)
    for index, steps in (("1", 18), ("0", 15)):
        restart()
        enter(task(index))
        assert len(train(Model()).seen) == steps


@pytest.mark.parametrize(
    ("changes", "script", "steps"),
    [
        ({"NODE_NAME": "b", "MY_POD_IP": "b", "WEB_SERVICE_HOST": "b", "WEB_PORT_80_TCP_ADDR": "b"}, "first", 15),
        ({"TARGET": "b"}, "first", 18),
        ({}, "edited", 18),
    ],
)
def test_a_pod_resumes_only_if_it_is_the_same(monkeypatch, restart, messages, changes, script, steps):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py")
    Path("train.py").write_text("first")
    enter({**KUBERNETES, "NODE_NAME": "a", "TARGET": "a"})
    stop(signal.SIGTERM)
    restart()
    Path("train.py").write_text(script)
    enter(changes)
    assert len(train(Model()).seen) == steps
    assert any("unfinished checkpoint" in each for each in messages) == (steps == 18)


def test_no_requeue_is_promised_through_torchrun(messages):
    enter({**GRID_ENGINE, **torchrun(), "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"})
    enter({"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"})
    assert prospects.describe(session().scheduler(), session().job())["run_again"] is False
    assert stop(signal.SIGUSR1) == 1
    assert "torchrun would turn the exit status 99" in messages[-1]


def test_a_later_job_with_the_same_id_is_another_run(restart):
    enter(LSF)
    stop(signal.SIGUSR2)
    restart()
    enter({"LSB_JOBFILENAME": "/home/.lsbatch/1800000000.4711.2"})
    assert len(train(Model()).seen) == 18


def test_attempts_are_counted_past_grid_engines_one(restart):
    enter(GRID_ENGINE)
    for attempt in range(4):
        stop(signal.SIGUSR1)
        assert session().job().attempt == attempt
        restart()
        enter({"RESTARTED": "1"})


def test_a_job_that_gets_no_further_stops_asking_for_restarts(restart):
    enter(LSF)
    statuses = []
    for attempt in range(4):
        with pytest.raises(SystemExit) as stopped:
            train(Model(lr=attempt, signal_at=("train", 3), number=signal.SIGUSR2))
        statuses.append(stopped.value.code)
        restart()
    assert statuses == [99, 99, 99, 1]


@pytest.mark.parametrize(("environ", "name", "job"), [(PBS, "qrerun", "3141[7].server"), (LSF, "brequeue", "4711[2]")])
def test_the_schedulers_command_requeues_but_not_after_sigterm(command, restart, environ, name, job):
    enter(environ)
    command(name)
    stop(signal.SIGUSR1)
    restart()
    stop(signal.SIGTERM, 6)
    assert requeues() == [job]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGALRM])
def test_where_there_is_no_requeue_it_says_what_to_type(messages, number):
    enter(FLUX)
    assert stop(number) == 1
    run_id = re.search(r"`LIGHTNING_ENVS_RUN_ID=(\S+) flux batch", messages[-1])[1]
    forget_everything()
    enter({"FLUX_ENCLOSING_ID": "ƒother", settings.RUN_ID: run_id})
    assert len(train(Model()).seen) == 15


def test_the_scripts_own_alarm_is_no_warning(request):
    alarms, before = [], signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, before))
    enter(FLUX)
    assert (len(train(Model(signal_at=("train", 3), number=signal.SIGALRM)).seen), alarms) == (18, [1])


def qstat(started_ago):
    return f"""Job Id: 3141[7].server.example
    job_state = R
    Resource_List.walltime = 01:00:00
    stime = {time.ctime(time.time() - started_ago)}
    run_count = 3"""


@pytest.mark.parametrize(
    ("environ", "name", "answer"), [(PBS, "qstat", None), (LSF, "bjobs", "0:04 L"), (FLUX, "flux", "240")]
)
def test_the_time_left(command, messages, environ, name, answer):
    command(name, answer or qstat(3600 - 240))
    enter({**environ, settings.STOP_BEFORE: "5m"})
    job = prospects.describe(session().scheduler(), session().job())
    assert (230 < job["seconds_left"] <= 240, job["warned"], job["saved"]) == (True, True, True)
    with pytest.raises(SystemExit):
        train(Model())
    assert "Saved step" in "".join(messages)


def test_what_pbs_and_lsf_tell_of_their_jobs(command):
    command("qstat", qstat(0))
    enter(PBS)
    live = session().scheduler().live_jobs(["3141[7].server", "5.server"])
    assert (session().job().attempt, live) == (2, {"3141[7].server": True})
    command("bjobs", "4711 2 RUN\n4712 0 PEND\n4713 0 EXIT")
    del os.environ["PBS_JOBID"]
    enter(LSF)
    assert session().scheduler().live_jobs(["4711[2]", "4712", "4713"]) == {"4711[2]": True, "4712": False}


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        ({**POD, "PET_MASTER_ADDR": "mnist-node-0-0.mnist"}, "mnist-node-0-0"),
        ({**POD, "PET_RDZV_ENDPOINT": "mnist-worker-0:23456"}, "mnist-worker-0"),
        ({**POD, "VC_WORKER_HOSTS": "mnist-worker-0.mnist,mnist-worker-1.mnist"}, "mnist-worker-0"),
        ({**KUBERNETES, "WORLD_SIZE": "4", "MASTER_ADDR": "sweep-0.sweep"}, "sweep"),
        ({**KUBERNETES, "WORLD_SIZE": "4", "MASTER_ADDR": "sweep-0.sweep", "HOSTNAME": "node7"}, "sweep"),
        (KUBERNETES, "sweep-3"),
        ({**POD, "PET_MASTER_ADDR": "10.0.0.4"}, None),
        (POD, None),
        ({"SGE_ROOT": "/sge", "JOB_ID": "build"}, None),
        ({"CLOUD_ML_JOB_ID": "5", "CLUSTER_SPEC": '{"task": {"trial": "2"}}'}, "5-2"),
        ({**POD, **PBS, "SLURM_JOB_ID": "77"}, "77"),
    ],
)
def test_the_jobs_name(environ, name):
    enter(environ)
    assert getattr(session().job(), "name", None) == name


def test_a_pod_that_is_no_job_is_left_alone():
    enter(POD)
    trainer = train(Model()).trainer
    assert (os.listdir(), [type(each).__name__ for each in trainer.callbacks]) == (["bin"], [])


def test_doctor_says_what_is_missing():
    enter(FLUX)
    job = prospects.describe(session().scheduler(), session().job())
    assert (job["warned"], job["run_again"], "--signal=USR1" in job["reasons"]["warned"]) == (None, False, True)


def install(source, monkeypatch):
    monkeypatch.syspath_prepend(plugins.lay_out(Path.cwd(), "acme_queue", source, schedulers={"acme": "AcmeQueue"}))
    monkeypatch.delitem(sys.modules, "acme_queue", raising=False)
    importlib.invalidate_caches()
    vars(session().plugins).pop("entries", None)
    vars(session().plugins).pop("outside", None)


@pytest.fixture
def uninstalled():
    entries = session().plugins.entries
    yield
    session().plugins.entries = entries


def test_the_guides_scheduler(monkeypatch, restart, uninstalled):
    install(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/adding-a-scheduler.md").read_text(), re.DOTALL)[1], monkeypatch
    )
    enter({"ACME_JOB": "a/1", "ACME_END": str(time.time() + 3600)})
    assert (stop(signal.SIGUSR2), session().scheduler().name) == (75, "acme")
    restart()
    assert len(train(Model()).seen) == 15


@pytest.mark.parametrize("body", ["pass", "read = lambda self, environ: 1 / 0", "read = lambda self, environ: 'a'"])
def test_a_broken_scheduler_is_one_warning(monkeypatch, uninstalled, body):
    install(f"from lightning_envs import Scheduler\nclass AcmeQueue(Scheduler):\n    {body}", monkeypatch)
    enter(PBS)
    with pytest.warns(UserWarning, match="broken entry point 'acme'") as caught:
        assert [session().scheduler().name for _ in range(2)] == ["pbs"] * 2
    assert len(caught) == 1
