"""`should_stop` and `requeue` in one process, and warnings that come outside a fit."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

import lightning_envs
from lightning_envs.core import settings
from tests.resumes.attempts import QUIET, restart
from tests.resumes.test_stopping import requeues
from tests.unit.environs import batch, enter, torchrun

pytestmark = pytest.mark.filterwarnings("ignore")
WARN = "import signal; signal.raise_signal(signal.SIGUSR1)"


def loop(number, at=3):
    """Return the step at which it stopped, and the exit status."""
    for step in range(10):
        if step == at:
            signal.raise_signal(number)
        if lightning_envs.should_stop():
            with pytest.raises(SystemExit) as stop:
                lightning_envs.requeue()
            return step, stop.value.code
    return None


def leave_the_job():
    for name in batch():
        del os.environ[name]


def test_in_peace_it_goes_on():
    assert loop(signal.SIGUSR1, at=None) is None


@pytest.mark.parametrize(
    ("number", "switch", "status", "asked"),
    [(signal.SIGUSR1, "on", 138, ["requeue 77"]), (signal.SIGUSR1, "off", 138, []), (signal.SIGTERM, "on", 143, [])],
)
def test_only_a_warning_requeues(number, switch, status, asked):
    enter({settings.REQUEUE: switch})
    assert (loop(number), requeues()) == ((3, status), asked)


@pytest.mark.parametrize(("number", "why"), [(signal.SIGUSR1, "no scheduler"), (signal.SIGTERM, "Got SIGTERM")])
def test_with_no_scheduler_it_exits_and_says_why(messages, number, why):
    leave_the_job()
    step, status = loop(number)
    assert (step, bool(status), why in messages[-1]) == (3, True, True)


def test_a_loop_that_never_gets_a_step_done_is_not_requeued_for_ever(messages):
    for _ in range(4):
        lightning_envs.current()
        assert loop(signal.SIGUSR1, at=0)[0] == 0
        restart()
    assert (len(requeues()), "got no further" in messages[-1]) == (3, True)


def test_forked_children_can_still_be_terminated():
    lightning_envs.should_stop()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


def test_sigterm_in_the_set_up_is_survived_and_the_handler_given_back():
    terminate = pl.callbacks.LambdaCallback(setup=lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        pl.Trainer(callbacks=[terminate], max_epochs=1, **QUIET).fit(BoringModel())
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def run(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)


def test_a_warning_before_the_trainer_is_acted_on_at_the_first_boundary():
    fit = "from pytorch_lightning.demos.boring_classes import *; pl.Trainer(max_epochs=1).fit(BoringModel())"
    done = run(f"import pytorch_lightning as pl; {WARN}; {fit}")
    assert ("Saved step 0" in done.stderr, requeues()) == (True, ["requeue 77"])


@pytest.mark.parametrize("call", ["current()", "run_id()", "share('a', int)", "rank_and_world_size()"])
def test_a_plain_script_is_protected_from_its_first_call(call):
    assert run(f"import lightning_envs as le; le.{call}; {WARN}; print(le.should_stop())").stdout == "True\n"


@pytest.mark.parametrize(("module", "in_a_job"), [("torch", True), ("pytorch_lightning", False)])
def test_other_programs_keep_pythons_default(module, in_a_job):
    if not in_a_job:
        leave_the_job()
    assert run(f"import {module}; {WARN}").returncode == -signal.SIGUSR1


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_other_stages_go_on_and_say_so_once(messages, stage):
    hook = f"on_{stage.replace('validate', 'validation')}_batch_start"
    warn = type("Warn", (pl.Callback,), {hook: lambda *_: signal.raise_signal(signal.SIGUSR1)})()
    getattr(pl.Trainer(callbacks=[warn], **QUIET), stage)(BoringModel())
    assert ([f"during `{stage}`" in each for each in messages], requeues()) == ([True], [])


@pytest.mark.parametrize(("where", "status"), [("job", 143), ("torchrun", 143), ("laptop", None)])
def test_sigterm_in_a_test_is_no_success_where_the_status_counts(messages, where, status):
    if where != "job":
        leave_the_job()
    if where == "torchrun":
        enter(torchrun(0, 1, 0, 1, 0, 1, TORCHELASTIC_MAX_RESTARTS=1))
    terminate = pl.callbacks.LambdaCallback(on_test_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(pl.utilities.exceptions.SIGTERMException) as stop:
        pl.Trainer(callbacks=[terminate], **QUIET).test(BoringModel())
    assert (stop.value.code, any("SIGTERM during `test`" in each for each in messages)) == (status, bool(status))
