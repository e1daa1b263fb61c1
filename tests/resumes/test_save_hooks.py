"""A script's `on_save_checkpoint` also runs for our saves. What it does there must change neither run nor resume."""

import multiprocessing
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from lightning_envs import LaunchError
from lightning_envs.resilience import backup
from tests.resumes.attempts import Clock, in_peace, interrupted, restart
from tests.resumes.hooked import Model, best, fit, flaws
from tests.resumes.kills import AT_EVERY_STEP, every_fourth
from tests.unit.environs import enter

pytestmark = pytest.mark.filterwarnings("ignore")


def change_weights(change):
    return lambda _, checkpoint: checkpoint.update(state_dict=dict(change(checkpoint["state_dict"].items())))


def halve_moments(_, checkpoint):
    for saved in checkpoint["optimizer_states"]:
        saved["state"] = {n: {name: each.half() for name, each in state.items()} for n, state in saved["state"].items()}


TRIMMING = {
    "frozen layers": change_weights(lambda items: [each for each in items if "encoder" not in each[0]]),
    "precision": change_weights(lambda items: [(name, each.half()) for name, each in items]),
    "names": change_weights(lambda items: [(f"net.{name}", each) for name, each in items]),
    "optimizers": lambda _, checkpoint: checkpoint.pop("optimizer_states"),
    "optimizers' states": lambda _, checkpoint: checkpoint["optimizer_states"].clear(),
    "optimizers' precision": halve_moments,
    "everything": lambda _, checkpoint: checkpoint.clear(),
}


@pytest.mark.parametrize(
    "hook", [lambda model, _: model.eval(), lambda model, _: model(torch.arange(3))], ids=["modes", "statistics"]
)
def test_a_hook_that_counts_on_the_validations_mode(hook):
    enter(AT_EVERY_STEP)
    assert fit(best(), on_save_checkpoint=hook) == in_peace(lambda _: fit(best(), on_save_checkpoint=hook))


@pytest.mark.parametrize("kills", [False, True], ids=["a stop", "the script's file"])
@pytest.mark.parametrize("part", TRIMMING)
def test_a_hook_that_trims_the_checkpoint(messages, part, kills):
    def script(callback):
        return fit(callback, *[every_fourth()] * kills, on_save_checkpoint=TRIMMING[part])

    expected = in_peace(script)
    assert interrupted(script, Clock([7], ["on_train_batch_start"], kills)) == (expected, 1)
    assert [each.split()[0] for each in messages if "Resuming" in each or "not exact" in each] == ["Resuming"]


def test_frozen_weights_stay_out():
    interrupted(lambda clock: fit(clock, on_save_checkpoint=TRIMMING["frozen layers"]), Clock([7]))
    checkpoint = torch.load(next(Path().rglob("model.ckpt")))
    assert ("'encoder." in repr(checkpoint), "lightning_envs" in checkpoint) == (False, False)


def test_the_scripts_load_gets_what_its_hook_has_made():
    loaded = []

    def save(model, checkpoint):
        TRIMMING["names"](model, checkpoint)
        checkpoint["state_dict"]["scale"] = 3

    def load(model, weights, **options):
        loaded.append(weights.pop("scale"))
        return Model.load_state_dict(model, {name[len("net.") :]: each for name, each in weights.items()}, **options)

    def script(callback):
        return fit(callback, on_save_checkpoint=save, load_state_dict=load)

    assert (in_peace(script), 1) == interrupted(script, Clock([7]))
    assert set(loaded) == {3}


@pytest.mark.parametrize(("part", "is_exact"), [("names", True), ("frozen layers", False)])
@pytest.mark.parametrize("has_finished", [False, True])
def test_a_frozen_layer_that_the_script_changes(messages, part, is_exact, has_finished):
    def nudge(model, *_):
        model.encoder[0].weight.add_(0.1)

    def script(callback):
        return fit(callback, on_save_checkpoint=TRIMMING[part], on_train_batch_end=nudge)

    expected = in_peace(script)
    if has_finished:
        enter(AT_EVERY_STEP)
        script(Clock().callback())
        restart()
    weights = script(Clock().callback()) if has_finished else interrupted(script, Clock([7]))[0]
    said = sum("not exact: encoder.0.weight has other values" in each for each in messages)
    assert (weights == expected, said) == (is_exact, not is_exact)


def test_a_cache_that_the_first_batch_builds_is_no_flaw(messages):
    def make_room(model, stage):
        model.register_buffer("cache", torch.empty(0), persistent=False)

    def build(model, *_):
        model.cache = torch.arange(4.0)

    interrupted(lambda clock: fit(clock, setup=make_room, on_train_batch_start=build), Clock([7]))
    assert [each.split()[0] for each in messages if "Resuming" in each or "not exact" in each] == ["Resuming"]


@pytest.mark.parametrize("heeds", [False, True])
def test_a_hook_that_exports_the_best_model(messages, heeds):
    def export(model, checkpoint):
        if not (heeds and "lightning_envs" in checkpoint):
            Path("export").write_text(str(model.global_step))

    enter(AT_EVERY_STEP)
    fit(best(), on_save_checkpoint=export)
    assert Path("export").read_text() == ("8" if heeds else "12")
    assert sum("they will not match the best checkpoint" in each for each in messages) == 1


def test_one_that_adds_to_the_checkpoint_gets_no_warning(messages):
    enter(AT_EVERY_STEP)
    fit(best(), on_save_checkpoint=lambda _, checkpoint: checkpoint.update(note=1))
    assert not messages


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="This Lightning has no WeightAveraging.")
@pytest.mark.parametrize("part", ["frozen layers", "precision", "everything"])
def test_a_hook_that_trims_averaged_weights(messages, part):
    def script(callback):
        return fit(callback, pl.callbacks.WeightAveraging(), on_save_checkpoint=TRIMMING[part])

    assert (in_peace(script), 1) == interrupted(script, Clock([7], ["on_train_batch_start"]))
    assert not flaws(messages)


class Shifting(torch.optim.SGD):
    """Like a schedule-free optimizer, it has other weights for a validation or a checkpoint than for training."""

    def shift(self, *, to_train):
        for group in self.param_groups:
            if group.get("trains", True) != to_train:
                group["trains"] = to_train
                for each in group["params"]:
                    each.data.mul_(1 / 0.7 if to_train else 0.7)


def fit_shifting(callback):
    return fit(
        callback,
        best(),
        configure_optimizers=lambda model: Shifting([{"params": model.head.parameters(), "trains": True}], lr=0.01),
        on_train_epoch_start=lambda model: model.trainer.optimizers[0].shift(to_train=True),
        on_validation_start=lambda model: model.trainer.optimizers[0].shift(to_train=False),
        on_save_checkpoint=lambda model, _: model.trainer.optimizers[0].shift(to_train=False),
    )


@pytest.mark.parametrize("stops", [[], [7]])
def test_a_hook_that_changes_the_models_own_weights(messages, stops):
    expected = in_peace(fit_shifting)
    enter(AT_EVERY_STEP)
    assert interrupted(fit_shifting, Clock(stops, ["on_train_batch_start"])) == (expected, len(stops))
    assert (flaws(messages), sum("They were put back" in each for each in messages)) == ([], 1 + len(stops))


def test_weights_that_were_swapped_with_an_average_are_left_to_the_script(messages):
    class Swapping(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.other, self.is_swapped = torch.ones(1, 8), False

        def swap(self, module, *, to):
            if self.is_swapped != to:
                weight, self.is_swapped = module.head[1].weight.data, to
                self.other, _ = weight.clone(), weight.copy_(self.other)

        def on_save_checkpoint(self, trainer, module, checkpoint):
            self.swap(module, to=True)

        def on_train_batch_start(self, trainer, module, *_):
            self.swap(module, to=False)

        def on_train_end(self, trainer, module):
            module.head[1].bias.data += self.other.sum()

    expected = in_peace(lambda _: fit(Swapping()))["head.1.bias"]
    enter(AT_EVERY_STEP)
    assert fit(Swapping())["head.1.bias"] == expected
    assert sum("They cannot be put back" in each for each in messages) == 1


def test_it_is_said_if_they_are_too_many_to_put_back(messages, monkeypatch):
    monkeypatch.setattr(backup, "_MOST_BYTES", 8)
    enter(AT_EVERY_STEP)
    fit_shifting(Clock().callback())
    assert sum("They cannot be put back" in each for each in messages) == 1


def test_a_hook_that_fails_is_named():
    def note_score(model, checkpoint):
        checkpoint["score"] = model.trainer.callback_metrics["score"]

    with pytest.raises(LaunchError, match=r"on_save_checkpoint raised KeyError\('score'\).*\nThe hook must work"):
        fit(Clock([2], ["on_train_batch_start"]).callback(), on_save_checkpoint=note_score)


@pytest.mark.parametrize("unfit", [lambda: lambda: None, multiprocessing.Lock], ids=["a lambda", "a lock"])
@pytest.mark.parametrize(
    "remove",
    [lambda _, saved: saved.pop("lr_schedulers"), lambda _, saved: saved["lr_schedulers"][0].pop("rule")],
    ids=["the entry", "the value"],
)
def test_a_hook_that_removes_what_cannot_be_pickled(messages, unfit, remove):
    def spoil(model):
        model.lr_schedulers().rule = unfit()

    def script(callback):
        return fit(callback, on_fit_start=spoil, on_save_checkpoint=remove)

    assert (in_peace(script), 1) == interrupted(script, Clock([7], ["on_train_batch_start"]))
    assert not flaws(messages)
