"""A fit that is killed with no warning goes on from a periodic save, or from the script's own checkpoint."""

import errno
import io
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO
from pytorch_lightning.strategies import SingleDeviceStrategy

from lightning_envs.core import settings
from lightning_envs.integration import fit, following
from lightning_envs.resilience import difference
from lightning_envs.resilience.checkpoints import CheckpointDirectory
from lightning_envs.resilience.save_timer import SaveTimer
from lightning_envs.resilience.snapshot import Snapshot
from lightning_envs.runs import progress
from lightning_envs.session import session
from tests.conftest import forget_everything
from tests.resumes.attempts import Killed, in_peace, restart
from tests.resumes.kills import AT_EVERY_STEP, at_step, every_fourth, kill, train, unbroken
from tests.unit.environs import batch, enter

pytestmark = pytest.mark.filterwarnings("ignore")


def exit_normally():
    fit._retire((lambda: sys._getframe())(), os.getpid())


@pytest.mark.parametrize(
    ("options", "said"),
    [({}, {}), ({"save_last": True}, {"ckpt_path": "last"}), ({"save_last": "link"}, {})],
    ids=["alone", "ckpt_path=last", "link"],
)
def test_from_the_scripts_checkpoint(options, said):
    kill(every_fourth(**options), at=10, **said)
    assert train(every_fourth(**options), **said) == (list(range(8, 18)), unbroken(every_fourth(**options)))


def test_from_one_that_is_written_in_the_background():
    kill(every_fourth(), at=10, plugins=[AsyncCheckpointIO()])
    assert train(every_fourth(), plugins=[AsyncCheckpointIO()]) == (list(range(8, 18)), unbroken(every_fourth()))


def test_the_scripts_checkpoint_stays_ordinary_and_is_not_copied():
    kill(every_fourth(), at=10)
    in_peace(lambda _: train(every_fourth(save_top_k=-1)))
    ours, stock = (torch.load(f"{root}/saved/step=8.ckpt", weights_only=True) for root in (".", "stock"))
    assert ours.keys() == stock.keys()
    assert b"lightning_envs" not in Path("saved/step=8.ckpt").read_bytes()
    assert 0 < max(path.stat().st_size for path in Path().rglob("difference.pt")) < 8192 * 4


@pytest.mark.parametrize("damage", ["cut", "empty", "another run's"])
def test_a_torn_checkpoint_of_the_scripts_is_passed_over(messages, damage):
    kill(every_fourth(save_top_k=-1), at=10)
    newest, older = Path("saved/step=8.ckpt"), Path("saved/step=4.ckpt").read_bytes()
    newest.write_bytes({"cut": newest.read_bytes()[:5000], "empty": b"", "another run's": older}[damage])
    assert train(every_fourth(save_top_k=-1)) == (list(range(4, 18)), unbroken(every_fourth()))
    assert sum("step 8 is passed over" in each and "step=8.ckpt" in each for each in messages) == 1


def test_a_kill_inside_the_scripts_save():
    class Dying(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)
            if checkpoint["global_step"] == 12:
                os.truncate(path, 100)
                raise Killed(137)

    kill(every_fourth(), at=None, plugins=[Dying()])
    assert train(every_fourth()) == (list(range(8, 18)), unbroken(every_fourth()))


def test_a_checkpoint_that_the_script_has_deleted_is_still_whole():
    kill(every_fourth(), at=10)
    Path("saved/step=8.ckpt").unlink()
    assert train(every_fourth()) == (list(range(8, 18)), unbroken(every_fourth()))


def test_with_nothing_whole_it_begins_again_and_says_so(messages):
    kill(every_fourth(), at=6)
    Path("saved/step=4.ckpt").write_bytes(b"")
    assert train(every_fourth()) == (list(range(18)), unbroken(every_fourth()))
    assert "starts from the beginning" in messages[-1]


def test_weights_alone_are_nothing_to_go_on_from():
    kill(every_fourth(save_weights_only=True), at=10)
    assert train(every_fourth(save_weights_only=True))[0][0] == 0


def test_another_job_does_not_load_the_scripts_checkpoint():
    kill(every_fourth(), at=10)
    enter({"SLURM_JOB_ID": "78", "SLURM_RESTART_COUNT": "0"})
    assert train(every_fourth())[0][0] == 0


def test_a_run_left_in_peace_leaves_only_what_the_script_saved():
    _, weights = train(every_fourth())
    exit_normally()
    assert (Path("requeue_checkpoints").exists(), weights) == (False, unbroken(every_fourth()))


@pytest.mark.parametrize(("ckpt_path", "first"), [(None, 4), ("last", 12)])
def test_following_the_script_has_a_budget(monkeypatch, messages, ckpt_path, first):
    monkeypatch.setattr(following, "_FREE_SECONDS", 1e-9)
    monkeypatch.setattr(following, "_FREE_SHARE", 0)
    monkeypatch.setattr(following, "_SHARE_OF_THE_SCRIPTS", 0)
    kill(every_fourth(save_last=True), at=14)
    steps, _ = train(every_fourth(save_last=True), ckpt_path=ckpt_path)
    assert (steps[0], any("not exact" in each for each in messages)) == (first, ckpt_path is not None)


def test_a_later_checkpoint_saved_by_hand_wins():
    by_hand = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint("saved/hand.ckpt"))
    kill(every_fourth(), by_hand, at=7)
    assert train(every_fourth(), ckpt_path="saved/hand.ckpt")[0][0] == 6


def test_a_checkpoint_that_is_overwritten_in_place(monkeypatch):
    class Dying(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).parent.mkdir(exist_ok=True)
            torch.save(checkpoint, path)
            if checkpoint["global_step"] == 12:
                raise Killed(137)

    def always_the_same():
        return ModelCheckpoint("saved", "model", every_n_train_steps=4, enable_version_counter=False)

    monkeypatch.setattr("tempfile.gettempdir", lambda: "/dev")
    kill(always_the_same(), at=None, plugins=[Dying()])
    monkeypatch.setattr("tempfile.gettempdir", os.getcwd)
    assert train(always_the_same()) == (list(range(8, 18)), unbroken(every_fourth()))


def write_whole(_, checkpoint, path, storage_options=None):
    torch.save(checkpoint, content := io.BytesIO())
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(content.getvalue())


def test_a_failed_write_leaves_the_file_that_it_was_to_replace(monkeypatch):
    def spoil(trainer, module, checkpoint):
        checkpoint["unpicklable"] = threading.Lock() if trainer.global_step == 8 else None

    monkeypatch.setattr("tempfile.gettempdir", lambda: "/dev")
    monkeypatch.setattr(TorchCheckpointIO, "save_checkpoint", write_whole)
    same = ModelCheckpoint("saved", "model", every_n_train_steps=4, enable_version_counter=False)
    with pytest.raises(TypeError, match="pickle"):
        train(same, LambdaCallback(on_save_checkpoint=spoil))
    assert torch.load("saved/model.ckpt")["global_step"] == 4


def test_a_file_that_is_moved_away_does_not_bring_back_the_one_before(monkeypatch):
    save = Trainer.save_checkpoint

    def save_and_upload(trainer, path, *args, **kwargs):
        save(trainer, path, *args, **kwargs)
        if trainer.global_step == 16 and Path(path).parent.name == "saved":
            os.remove(path)

    monkeypatch.setattr("tempfile.gettempdir", lambda: "/dev")
    monkeypatch.setattr(TorchCheckpointIO, "save_checkpoint", write_whole)
    monkeypatch.setattr(Trainer, "save_checkpoint", save_and_upload)
    train(ModelCheckpoint("saved", "model", every_n_train_steps=4, enable_version_counter=False))
    assert not Path("saved/model.ckpt").exists()


def test_a_checkpoint_that_is_moved_away_displaces_no_periodic_save(monkeypatch):
    class Uploading(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            os.remove(filepath)

    enter(AT_EVERY_STEP)
    monkeypatch.setattr(SaveTimer, "is_due", lambda *_: session().fit.trainer.global_step == 3)
    kill(Uploading("saved", every_n_train_steps=4), at=14)
    assert train(Uploading("saved", every_n_train_steps=4)) == (list(range(3, 18)), unbroken(every_fourth()))


@pytest.mark.parametrize("kills", [[6], [6, 7]])
def test_the_checkpoint_that_the_run_started_from_is_kept(kills):
    def saving():
        return ModelCheckpoint("stock/saved", "{step}", every_n_train_steps=4)

    in_peace(lambda _: train(every_fourth(), max_steps=4))
    enter(AT_EVERY_STEP)
    for step in kills:
        kill(saving(), at=step, ckpt_path="stock/saved/step=4.ckpt")
    assert train(saving(), ckpt_path="stock/saved/step=4.ckpt")[0][0] == kills[-1]
    assert sorted(os.listdir("stock/saved")) == ["step=16.ckpt", "step=4.ckpt"]


@pytest.mark.parametrize("skips", [True, False])
def test_a_fold_is_not_taken_for_the_finished_one_before_it(skips):
    _, weights = train(ModelCheckpoint("fold0"))
    kill(ModelCheckpoint("fold1"), at=3)
    if skips:
        assert train(ModelCheckpoint("fold1"))[0] == list(range(18))
    else:
        assert train(ModelCheckpoint("fold0")) == ([], weights)


def test_periodic_saves_change_nothing():
    enter(AT_EVERY_STEP)
    assert train() == (list(range(18)), unbroken())


@pytest.mark.parametrize("name", ["model.ckpt", "rank-0.pt"])
def test_a_torn_periodic_save_is_passed_over(messages, name):
    enter(AT_EVERY_STEP)
    kill(at=10)
    os.truncate(next(Path().rglob(f"step-10-*/{name}")), 100)
    assert train() == (list(range(9, 18)), unbroken())
    assert sum("step 10 is passed over" in each for each in messages) == 1


def test_a_periodic_save_that_fails_is_one_warning(messages):
    def refuse(*_):
        raise OSError("No space left on device")

    enter(AT_EVERY_STEP)
    assert train(LambdaCallback(on_save_checkpoint=refuse)) == (list(range(18)), unbroken())
    assert sum("Training goes on" in each for each in messages) == 1


def test_a_save_that_fails_after_a_hook_has_drawn_changes_no_weight():
    def draw_and_refuse(*_):
        torch.rand(())
        raise OSError("No space left on device")

    expected = unbroken()
    enter(AT_EVERY_STEP)
    assert train(LambdaCallback(on_save_checkpoint=draw_and_refuse)) == (list(range(18)), expected)


def test_a_logger_that_cannot_be_flushed_does_not_cost_the_save(messages):
    class Down(DummyLogger):
        def save(self):
            if is_down:
                raise ConnectionError("The server is down")

    is_down = []
    enter(AT_EVERY_STEP)
    kill(
        at_step(1, lambda: is_down.append(True)),
        LambdaCallback(on_exception=lambda *_: is_down.clear()),
        at=10,
        logger=Down(),
    )
    assert sum("Down could not be flushed" in each for each in messages) == 1
    steps, weights = train()
    assert (steps[0] >= 9, weights) == (True, unbroken())


def test_a_stop_that_may_not_write_keeps_the_save_before(monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    def warn():
        refusing.setattr(CheckpointDirectory, "save_checkpoint", refuse)
        # As Lightning's own writer does with this error.
        refusing.setattr("lightning_fabric.plugins.io.torch_io._atomic_save", lambda *_: None)
        signal.raise_signal(signal.SIGUSR1)

    enter({settings.REQUEUE: "off"})
    with monkeypatch.context() as refusing, pytest.raises(Exception, match=r"could not be saved.*Permission denied"):
        train(every_fourth(), at_step(9, warn))
    restart()
    assert train(every_fourth()) == (list(range(8, 18)), unbroken(every_fourth()))


def test_a_write_of_ours_is_no_part_of_lightnings_transaction(tmp_path):
    directory = CheckpointDirectory(str(tmp_path))
    path = Path(directory.checkpoint_path("step-1"))
    path.parent.mkdir()
    with fsspec.filesystem("file").transaction:
        directory.save_checkpoint("step-1", lambda file: file.write(b"whole"))
        assert path.read_bytes() == b"whole"


def test_training_goes_on_during_a_periodic_save_which_holds_one_step(slow_disk):
    kill(at_step(9, slow_disk.set), at=10)
    assert train() == (list(range(3, 18)), unbroken())


def test_a_stop_waits_for_a_save_in_flight(slow_disk):
    def warn():
        signal.raise_signal(signal.SIGUSR1)
        threading.Timer(0.5, slow_disk.set).start()

    enter({settings.REQUEUE: "off"})
    with pytest.raises(SystemExit, match="138"):
        train(at_step(9, warn))
    restart()
    assert train() == (list(range(10, 18)), unbroken())


def test_a_write_that_fails_in_the_background_is_one_warning(monkeypatch, messages):
    def onto_a_full_disk(self, save, write):
        with open("/dev/full", "wb") as file:
            write(file)

    enter(AT_EVERY_STEP)
    monkeypatch.setattr(CheckpointDirectory, "save_checkpoint", onto_a_full_disk)
    kill(at=10)
    (warning,) = messages
    assert ("No space left" in warning, list(Path().rglob("step-*"))) == (True, [])


def test_a_snapshot_is_what_torch_would_have_saved_then():
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    state = {"row": weight.detach()[1], "turned": weight.detach().T, "own": weight, "seen": [1], "other": Guarded()}
    state["sparse"] = torch.eye(2).to_sparse()
    torch.save(state, expected := io.BytesIO())
    snapshot = Snapshot(state)
    weight.data += 1
    state["sparse"] *= 2
    state["seen"].append(2)
    snapshot.write(found := io.BytesIO())
    assert (found.getvalue(), Guarded.calls) == (expected.getvalue(), ["pickled", "pickled"])


class Guarded:
    calls = []  # noqa: RUF012

    def __getstate__(self):
        self.calls.append("pickled")
        return {"state": 1}

    def __setstate__(self, state):
        self.calls.append("unpickled")


def test_a_save_stays_if_a_note_on_it_fails(monkeypatch, messages):
    def stale(*_):
        raise OSError("Stale file handle")

    enter(AT_EVERY_STEP)
    monkeypatch.setattr(progress, "note_save", stale)
    kill(at=10)
    assert messages == []
    steps, weights = train()
    assert (steps[0] >= 9, weights) == (True, unbroken())


def test_a_signal_during_a_slow_save_starts_no_further_periodic_one(slow_disk, monkeypatch):
    def is_due(*_):
        if (step := session().fit.trainer.global_step) == 6:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
            threading.Timer(1, slow_disk.set).start()
        return step in (3, 6)

    committed, commit = [], CheckpointDirectory.commit
    monkeypatch.setattr(SaveTimer, "is_due", is_due)
    monkeypatch.setattr(CheckpointDirectory, "commit", lambda *each: committed.append(each[1]) or commit(*each))
    enter({settings.REQUEUE: "off"})
    with pytest.raises(SystemExit, match="138"):
        train()
    assert [record["global_step"] for record in committed] == [3, 7]


SLOW_WRITE = """
import os, sys, time
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from lightning_envs.resilience.snapshot import Snapshot

write, began = Snapshot.write, []
Snapshot.write = lambda *each: began.append(1) or {during} or write(*each)
hooks = {{"on_train_batch_end": lambda *_: began and {fault}, "on_exception": lambda *_: {on_exception}}}
callbacks = [pl.callbacks.LambdaCallback(**hooks)]
pl.Trainer(max_steps=10**6, logger=False, enable_checkpointing=False, callbacks=callbacks).fit(BoringModel())
"""


@pytest.mark.parametrize(
    ("during", "fault", "on_exception", "status", "saves"),
    [
        ("time.sleep(1)", "1 / 0", "sys.exit(3)", 3, 1),
        ("any(time.sleep(pause) or os.kill(os.getpid(), 2) for pause in (1, 5)) or time.sleep(5)", "0", "0", -2, 0),
    ],
    ids=["the exit waits though our hook is skipped", "a second Ctrl-C ends the wait"],
)
def test_an_exception_during_a_periodic_save(during, fault, on_exception, status, saves):
    script = SLOW_WRITE.format(during=during, fault=fault, on_exception=on_exception)
    script = f"import signal; signal.signal(2, signal.default_int_handler){script}"
    environ = {**os.environ, settings.RUN_ID: "slow", settings.SAVE_EVERY: "0.1s"}
    result = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True, text=True, timeout=60)
    assert (result.returncode, len(list(Path().rglob("latest.json")))) == (status, saves), result.stderr


def test_a_strategy_that_reads_its_checkpoint_finds_it():
    class Uploading(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            found.append(os.path.exists(filepath))

    found = []
    enter(AT_EVERY_STEP)
    train(strategy=Uploading())
    assert (len(found) > 2, all(found)) == (True, True)


def test_a_finished_stage_is_not_trained_again():
    enter({settings.SAVE_EVERY: "1h"})
    _, weights = train()
    kill(at=3)
    assert train() == ([], weights)


def test_a_chain_saves_and_exits_and_its_later_links_train_nothing(messages):
    warn = LambdaCallback(on_train_epoch_end=lambda *_: signal.raise_signal(signal.SIGUSR1))
    enter({settings.REQUEUE: "off", settings.RUN_ID: "chain"})
    with pytest.raises(SystemExit, match="138"):
        train(warn, default_root_dir="20260101-000077")
    assert (Path("requeues").exists(), "Not requeueing" in messages[-1]) == (False, True)
    links = []
    for job in ("78", "79"):
        forget_everything()
        enter({"SLURM_JOB_ID": job})
        links.append(train(default_root_dir=f"20260101-0000{job}"))
        exit_normally()
    assert links == [(list(range(6, 18)), weights := unbroken()), ([], weights)]


def test_a_job_submitted_again_is_told_how_to_go_on(messages):
    def submit(job, **variables):
        forget_everything()
        messages.clear()
        enter({"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": "0", **variables})
        result = train(every_fourth())
        exit_normally()
        return result

    kill(every_fourth(), at=10)
    assert submit("78")[0][0] == 0
    (hint,) = messages
    assert "unfinished checkpoint at step 8" in hint
    name, run = hint.split()[-1].split("=")
    assert submit("79", **{name: run}) == (list(range(8, 18)), unbroken(every_fourth()))
    submit("80", **{name: ""})
    assert messages == []


@pytest.mark.parametrize("is_named", [True, False])
def test_with_no_launcher_it_takes_a_name_too(is_named, recwarn):
    for name in batch():
        del os.environ[name]
    enter({**AT_EVERY_STEP, settings.RUN_ID: "mine" * is_named})
    with pytest.raises(Killed):
        train(kill_at=10)
    forget_everything()
    assert train() == (list(range(10 * is_named, 18)), unbroken())
    assert Path("requeue_checkpoints").exists() == is_named
    assert any(settings.RUN_ID in str(each.message) for each in recwarn) != is_named


def test_a_difference_restores_the_checkpoint():
    masks = [torch.zeros(1000).index_fill(0, torch.arange(start, start + 100), 1) for start in range(0, 1000, 100)]
    base, later = {"masks": masks}, {"masks": [*masks[:8], masks[9], masks[8]], "step": 3}
    left = difference.without(later, difference.signatures(base))
    assert [torch.is_tensor(each) for each in left["masks"]] == [False] * 8 + [True] * 2
    torch.testing.assert_close(difference.filled(left, base), later, rtol=0, atol=0)


KILLED_AT_A_CALL = """
import os, random, signal, sys
from tests.resumes import test_kills
from tests.unit.environs import srun

def attempt(calls):
    # Lightning's and our file operations are audited, so many of the moments lie inside a save.
    def count(event, arguments):
        nonlocal calls
        if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir") and os.getcwd() in str(arguments[0]):
            calls -= 1
            if not calls:
                print("killed at", event, arguments[0], flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    steps, weights = test_kills.train(max_epochs=30)
    print("done", steps[0], hash(str(weights)), flush=True)

for number, calls in enumerate([*random.Random(0).choices(range(20, 120), k=int(sys.argv[1])), 0]):
    if not (child := os.fork()):
        os.environ.update(srun([1], SLURM_RESTART_COUNT=number))
        attempt(calls)
        os._exit(0)
    os.waitpid(child, 0)
"""


def test_sigkill_at_thirty_moments():
    def run(kills, **variables):
        environ = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "0", **variables}
        command = [sys.executable, "-c", KILLED_AT_A_CALL, str(kills)]
        done = subprocess.run(
            command, env={**environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=280
        )
        assert "Traceback" not in done.stderr
        assert "not exact" not in done.stderr
        return done.stdout.splitlines()

    *kills, end = run(30, **AT_EVERY_STEP)
    assert [each.split()[0] for each in kills] == ["killed"] * 30
    assert sum("/step-" in each or "latest.json" in each for each in kills) > 10
    _, first_step, weights = end.split()
    assert int(first_step) > 30
    assert run(0, LIGHTNING_ENVS="off") == [f"done 0 {weights}"]
