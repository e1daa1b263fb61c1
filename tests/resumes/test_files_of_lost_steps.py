"""A restart that goes back past a file of the script's leaves the folder as an unbroken run would."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_envs.integration.following import Follower
from lightning_envs.resilience.save_timer import SaveTimer
from lightning_envs.session import session
from tests.resumes import kills
from tests.resumes.attempts import Killed, in_peace
from tests.resumes.kills import AT_EVERY_STEP, at_step, kill, train
from tests.unit.environs import enter

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def one_save_at_step_three(monkeypatch):
    enter(AT_EVERY_STEP)
    monkeypatch.setattr(SaveTimer, "is_due", lambda *_: session().fit.trainer.global_step == 3)


def every_fourth(**options):
    """Older releases of Lightning would also write `last.ckpt` at each epoch's end."""
    return kills.every_fourth(save_on_train_epoch_end=False, **options)


def steps_in(folder="saved"):
    return {path.name: torch.load(path, weights_only=True)["global_step"] for path in Path(folder).iterdir()}


def steps_in_peace(callbacks):
    in_peace(lambda _: train(*callbacks()))
    return steps_in("stock/saved")


def after_the_save_of(step):
    """A kill before the next boundary, where the addition would be written."""

    def die(trainer, *_):
        if trainer.global_step == step:
            raise Killed(137)

    return type("Late", (ModelCheckpoint,), {"on_train_batch_end": lambda _, *each: die(*each)})(save_top_k=0)


def dying_in(name, length):
    class Dying(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)
            if Path(path).name == name:
                if length is not None:
                    os.truncate(path, length)
                raise Killed(137)

    return [Dying()]


@pytest.mark.parametrize("step", [4, 12])
@pytest.mark.parametrize("options", [{"save_last": True}, {"save_last": "link"}, {"save_top_k": -1}], ids=str)
def test_a_kill_before_the_addition(options, step):
    kill(every_fourth(**options), after_the_save_of(step), at=None)
    assert train(every_fourth(**options), after_the_save_of(None))[0][0] == step - 4
    assert steps_in() == steps_in_peace(lambda: [every_fourth(**options)])


@pytest.mark.parametrize("length", [0, 100])
@pytest.mark.parametrize("name", ["last.ckpt", "step=12.ckpt"])
def test_a_kill_that_tears_the_file(name, length):
    kill(every_fourth(save_last=True), at=None, plugins=dying_in(name, length))
    train(every_fourth(save_last=True))
    assert steps_in() == {"step=16.ckpt": 16, "last.ckpt": 16}


@pytest.mark.usefixtures("one_save_at_step_three")
@pytest.mark.parametrize("stops", [[14], [14, 6], [6, 14, 10]], ids=str)
@pytest.mark.parametrize("name", ["{step}", "{epoch}", "model"])
def test_several_lost_files_of_two_callbacks(name, stops):
    def callbacks():
        options = {"dirpath": "saved", "filename": name, "save_weights_only": True, "save_last": True}
        return [
            ModelCheckpoint(**options, every_n_train_steps=2, monitor="step", mode="max", save_top_k=2),
            ModelCheckpoint(**options, every_n_train_steps=3, save_top_k=-1),
        ]

    for step in stops:
        kill(*callbacks(), at=step)
    assert train(*callbacks())[0][0] == 3
    assert steps_in() == steps_in_peace(callbacks)


@pytest.mark.usefixtures("one_save_at_step_three")
def test_a_name_that_comes_again_keeps_all_its_files(messages):
    def callbacks():
        return [
            LambdaCallback(on_train_batch_end=lambda trainer, module, *_: module.log("odd", trainer.global_step % 2)),
            ModelCheckpoint("saved", "{odd}", every_n_train_steps=1, save_top_k=-1, save_weights_only=True),
        ]

    kill(*callbacks(), at=9)
    train(*callbacks())
    assert (len(found := steps_in()), found) == (18, steps_in_peace(callbacks))
    assert [each for each in messages if "is left" in each] == []


@pytest.mark.usefixtures("one_save_at_step_three")
def test_two_callbacks_keep_a_link_each():
    def callbacks():
        options = {"dirpath": "saved", "save_weights_only": True, "save_last": "link"}
        return [ModelCheckpoint(**options, every_n_train_steps=steps) for steps in (4, 5)]

    kill(*callbacks(), at=11)
    train(*callbacks())
    assert steps_in() == steps_in_peace(callbacks)


def test_another_runs_files_stay():
    Path("saved").mkdir()
    for name in ("last.ckpt", "step=4.ckpt"):
        torch.save({"global_step": 1}, f"saved/{name}")
    kill(every_fourth(save_last=True), after_the_save_of(4), at=None)
    train(every_fourth(save_last=True), after_the_save_of(None))
    assert steps_in() == {"last.ckpt": 1, "step=4.ckpt": 1, "last-v1.ckpt": 16, "step=16.ckpt": 16}


@pytest.mark.parametrize("has_returned", [True, False])
def test_a_name_that_another_run_has_taken_since_is_left_to_it(messages, has_returned):
    plugins = [] if has_returned else dying_in("step=12.ckpt", None)
    kill(every_fourth(), after_the_save_of(12), at=None, plugins=plugins)
    torch.save({"global_step": 1}, "saved/step=12.ckpt")
    train(every_fourth(), after_the_save_of(None))
    assert steps_in() == {"step=12.ckpt": 1, "step=16.ckpt": 16}
    assert sum("step=12.ckpt is left as it is, since another run" in each for each in messages) == 1


def test_another_runs_link_stays():
    kill(every_fourth(save_last="link"), after_the_save_of(4), at=None)
    torch.save({"global_step": 1}, "saved/step=4.ckpt")
    train(every_fourth(save_last="link"), after_the_save_of(None))
    assert steps_in() == {"last.ckpt": 1, "step=4.ckpt": 1, "last-v1.ckpt": 16, "step=16.ckpt": 16}


@pytest.mark.parametrize("is_replaced", [True, False])
def test_in_a_store_whose_files_have_no_mtime(tmp_path, is_replaced):
    def callbacks(step):
        return ModelCheckpoint(f"memory://{tmp_path}", "{step}", every_n_train_steps=4), after_the_save_of(step)

    store, path = fsspec.filesystem("memory"), f"{tmp_path}/step=4.ckpt"
    kill(*callbacks(4), at=None)
    if is_replaced:
        store.pipe(path, store.cat(path))
    train(*callbacks(None))
    assert store.exists(path) == is_replaced
    store.rm(str(tmp_path), recursive=True)


@pytest.mark.parametrize("last", [True, "link"])
def test_a_start_from_the_beginning_does_not_write_over_later_weights(monkeypatch, messages, last):
    monkeypatch.setattr(Follower, "_has_time", lambda _: False)
    kill(every_fourth(save_last=last), at=14)
    kill(every_fourth(save_last=last), at=6)
    assert steps_in() == {"step=12.ckpt": 12, "last.ckpt": 12, "step=4.ckpt": 4, "last-v1.ckpt": 4}
    assert sum("last.ckpt is left as it is, until training is at its step, 12" in each for each in messages) == 1


def test_weights_that_may_be_a_pruned_trials_stay():
    for _ in range(2):
        kill(every_fourth(save_weights_only=True), at=6)
    assert steps_in() == {"step=4.ckpt": 4, "step=4-v1.ckpt": 4}


def test_a_trial_that_differs_in_a_word_does_not_take_the_names():
    def naming(activation):
        return LambdaCallback(setup=lambda _, module, stage: module.hparams.update(activation=activation))

    kill(naming("relu"), every_fourth(), after_the_save_of(4), at=None)
    kill(naming("gelu"), every_fourth(), after_the_save_of(None), at=6)
    assert steps_in() == {"step=4.ckpt": 4, "step=4-v1.ckpt": 4}


def test_the_files_of_a_fit_whose_exception_was_caught_stay():
    with pytest.raises(Killed):
        train(every_fourth(), after_the_save_of(4))
    kill(at=1)
    kill(every_fourth(), after_the_save_of(None), at=6)
    assert steps_in() == {"step=4.ckpt": 4, "step=4-v1.ckpt": 4}


def test_another_runs_empty_marker_stays():
    kill(every_fourth(), after_the_save_of(4), at=None)
    Path("saved/step=4.ckpt").write_bytes(b"")
    train(every_fourth(), after_the_save_of(None))
    assert Path("saved/step=4.ckpt").read_bytes() == b""


@pytest.mark.parametrize("has_only_weights", [True, False])
def test_a_path_that_only_the_scripts_plugin_understands(has_only_weights):
    class Remote(ModelCheckpoint):
        def format_checkpoint_name(self, metrics, *args, **kwargs):
            return f"vault://{metrics['step']}"

    class Vault(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            stored.append(path)

    stored = []
    callback = Remote(save_top_k=-1, save_weights_only=has_only_weights, enable_version_counter=False)
    train(callback, plugins=[Vault()])
    assert stored == ["vault://6", "vault://12", "vault://18"]


@pytest.mark.parametrize("has_only_weights", [True, False])
def test_a_hook_may_pickle_the_strategy_during_a_save(messages, has_only_weights):
    def copy(trainer, *_):
        copies.append(pickle.loads(pickle.dumps(trainer.strategy)))

    copies = []
    enter(AT_EVERY_STEP)
    train(every_fourth(save_weights_only=has_only_weights), LambdaCallback(on_save_checkpoint=copy))
    assert (messages, len(copies) > 4) == ([], True)
    assert all(each.save_checkpoint.__self__ is each for each in copies)


@pytest.mark.parametrize("plugin", [TorchCheckpointIO, AsyncCheckpointIO])
def test_a_fit_that_has_ended_leaves_no_note(plugin):
    train(ModelCheckpoint("saved", every_n_train_steps=18, save_weights_only=True), plugins=[plugin()])
    assert not Path("requeue_checkpoints").exists()


@pytest.mark.parametrize("has_saved", [True, False])
def test_another_trial_does_not_take_the_names(monkeypatch, has_saved):
    kill(every_fourth(), after_the_save_of(4), at=None)
    monkeypatch.setattr(torch, "manual_seed", lambda _: torch.random.manual_seed(7))
    if has_saved:
        enter(AT_EVERY_STEP)
        kill(every_fourth(), after_the_save_of(None), at=3)
    kill(every_fourth(), after_the_save_of(None), at=6)
    assert steps_in() == {"step=4.ckpt": 4, "step=4-v1.ckpt": 4}


@pytest.mark.usefixtures("one_save_at_step_three")
def test_files_that_are_written_in_the_background():
    options = {"save_weights_only": True, "save_last": True}
    kill(every_fourth(**options), at=6, plugins=[AsyncCheckpointIO()])
    train(every_fourth(**options), plugins=[AsyncCheckpointIO()])
    assert steps_in() == {"step=16.ckpt": 16, "last.ckpt": 16}


@pytest.mark.skipif(not hasattr(ModelCheckpoint(), "save_on_exception"), reason="Lightning is too old")
@pytest.mark.usefixtures("one_save_at_step_three")
def test_a_last_that_an_exception_has_written():
    def callback():
        return ModelCheckpoint("saved", "{step}", every_n_train_steps=8, save_last=True, save_on_exception=True)

    kill(callback(), at=6)
    train(callback())
    assert steps_in() == {"step=6.ckpt": 6, "step=16.ckpt": 16, "last.ckpt": 16}


@pytest.mark.usefixtures("one_save_at_step_three")
def test_a_kill_before_a_file_is_replaced():
    class Dying(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == 8 and Path(path).name == "last.ckpt":
                raise Killed(137)
            super().save_checkpoint(checkpoint, path)

    kill(every_fourth(save_weights_only=True, save_last=True), at=None, plugins=[Dying()])
    train(every_fourth(save_weights_only=True, save_last=True))
    assert steps_in() == {"step=16.ckpt": 16, "last.ckpt": 16}


@pytest.mark.parametrize(
    "content", ["", '{"format": 1, "fits": [], "hyperparameters": "", "files": {"a": 1}}', '{"format": 2}']
)
def test_a_damaged_note_does_not_stop_the_resume(content):
    kill(every_fourth(), at=10)
    next(Path().rglob("written.json")).write_text(content)
    assert train(every_fourth())[0] == list(range(8, 18))


def test_a_root_that_cannot_be_written_does_not_stop_the_script():
    blocked = at_step(0, Path("requeue_checkpoints").touch)
    assert train(every_fourth(save_weights_only=True), blocked)[0] == list(range(18))


ON_TWO_RANKS = """
import os
import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.demos.boring_classes import BoringModel

class Late(ModelCheckpoint):
    def on_train_batch_end(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, 1, "0"):
            os.kill(os.getpid(), 9)

callbacks = [ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_last=True), Late(save_top_k=0)]
pl.Trainer(max_steps=8, accelerator="cpu", logger=False, callbacks=callbacks).fit(BoringModel())
"""


def test_the_ranks_agree_on_the_names():
    Path("train.py").write_text(ON_TWO_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    done = subprocess.run([*torchrun, "train.py"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, steps_in()) == (0, {"step=8.ckpt": 8, "last.ckpt": 8}), done.stderr
    assert "starts from the beginning" in done.stderr
