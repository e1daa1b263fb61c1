"""Several ranks under torchrun, inside a job that is only variables."""

import random
from array import array
from collections import Counter

import pytest

from lightning_envs.resilience import dealing
from tests.resumes.ranks import launch

CPU = {"accelerator": "cpu"}
slow = pytest.mark.slow
EXACT = [
    pytest.param(3, ["2 training 1", "0 training 12"], {}, {}, id="three ranks, after the first step and later"),
    pytest.param(3, ["1 training 3"], {}, {"MANUAL": 1}, id="gradients gathered by hand", marks=slow),
    pytest.param(2, ["1 training 17"], {}, {"LOADER": "stateful"}, id="stateful", marks=slow),
    pytest.param(2, ["1 training 17"], {}, {"LOADER": "subset", "WORKERS": 1}, id="a wrapped sampler", marks=slow),
    pytest.param(2, ["1 training 7"], {}, {"RATE_AT_A_LOAD": "[0.5, 0.5]"}, id="a load hook", marks=slow),
    pytest.param(2, ["1 training 17"], {}, {"LOADER": "stream"}, id="stream", marks=slow),
    pytest.param(
        3, ["1 training 7"], {"strategy": "ddp_find_unused_parameters_true"}, {}, id="unused parameters", marks=slow
    ),
]


@pytest.mark.parametrize(("ranks", "stops", "trainer", "variables"), EXACT)
def test_the_same_weights_and_metrics(ranks, stops, trainer, variables):
    said = {"trainer": {**CPU, **trainer}, **variables}
    *_, last = (launch(ranks, stop=stop, **said) for stop in [*stops, None])
    assert last.results == launch(ranks, folder="stock", **said).results
    assert "not exact" not in last.log


@slow
def test_a_load_hook_that_gives_each_rank_another_state_is_said():
    *_, last = (launch(2, stop=stop, trainer=CPU, RATE_AT_A_LOAD="[0.5, 0.4]") for stop in ["1 training 7", None])
    assert last.log.count("not exact: the script's hooks change the checkpoint's optimizer_states") == 1


@slow
@pytest.mark.parametrize(("hook", "is_said"), [("POWER_SGD", True), ("FP16_COMPRESS", False)])
def test_a_communication_hook_with_a_state_is_said(hook, is_said):
    *_, last = (launch(2, stop=stop, trainer=CPU, COMM_HOOK=hook) for stop in ["1 training 7", None])
    assert last.log.count("not exact: the state of DDP's communication hook") == is_said


@slow
def test_a_long_validation_on_one_rank_is_cut_off_while_gradients_are_pending():
    trainer = {**CPU, "use_distributed_sampler": False, "limit_train_batches": 4, "max_epochs": 1}
    said = {"trainer": {**trainer, "val_check_interval": 3, "accumulate_grad_batches": 2}, "LONG": "rank 0"}
    first = launch(2, stop="0 validation 3", **said)
    assert 2 < max(report.get("validated", 0) for report in first.reports) < 20
    assert launch(2, **said).results == launch(2, folder="stock", **said).results


@slow
@pytest.mark.parametrize("more", [{}, {"ONLOOKER": 1}], ids=["alike", "with a callback on rank 0 alone"])
def test_a_slow_rank_need_not_catch_up_in_a_validation(more):
    said = {"trainer": {**CPU, "limit_train_batches": 2, "max_epochs": 2}, "LONG": "all", "STASH": 1, **more}
    first = launch(2, stop="0 validation 3", **said)
    assert 2 < max(report.get("validated", 0) for report in first.reports) < 20
    last = launch(2, **said)
    # DDP has given rank 1 other buffers since the validation began. That is no hook's doing.
    assert (last.results, "not exact" in last.log) == (launch(2, folder="stock", **said).results, False)


@slow
@pytest.mark.parametrize("empty", ["1:0 1:1 1:2", "1:1 0:2"])
def test_a_stop_in_a_validation_with_loaders_that_are_empty_on_one_rank(empty):
    trainer = {**CPU, "limit_train_batches": 2, "max_epochs": 1, "num_sanity_val_steps": 0}
    said = {"trainer": trainer, "LONG": "all", "EMPTY": empty, "GATHER": 1}
    launch(2, stop="0 validation 1", **said)
    assert launch(2, **said).results == launch(2, folder="stock", **said).results


@slow
def test_a_rank_whose_first_validation_loader_is_empty_still_takes_the_buffers():
    said = {"trainer": {**CPU, "limit_train_batches": 2, "num_sanity_val_steps": 0}, "EMPTY": "1:0 0:1"}
    assert launch(2, **said).results == launch(2, folder="stock", **said).results


@pytest.mark.parametrize(
    ("sizes", "loader"),
    [
        ((1, 2, 3), "shuffled"),
        pytest.param((3, 2, 1), "shuffled", marks=slow),
        pytest.param((2, 1, 2), "sequential", marks=slow),
        pytest.param((2, 3, 1), "subset", marks=slow),
    ],
)
def test_another_number_of_ranks_loses_no_sample(sizes, loader):
    stops = ["0 training 4", "0 training 2", None]
    said = {"trainer": {**CPU, "limit_val_batches": 0}, "LOADER": loader}
    attempts = [launch(ranks, stop=stop, **said) for ranks, stop in zip(sizes, stops, strict=True)]
    seen = Counter(sample for attempt in attempts for sample in attempt.samples(0))
    assert (sorted(seen), sorted(attempts[-1].samples(1))) == (list(range(60)), list(range(60)))
    assert seen.total() < 66
    assert attempts[-1].log.count(f"not exact: the number of ranks is {sizes[2]}") == 1


@slow
def test_a_rest_that_leaves_each_rank_one_sample_for_batch_norm():
    said = {"trainer": {**CPU, "limit_val_batches": 0}}
    first, last = launch(1, stop="0 training 8", **said), launch(3, **said)
    assert (len(first.samples(0)), len(last.samples(0))) == (16, 48)


@slow
def test_another_number_of_ranks_keeps_the_batches_of_a_batch_sampler():
    said = {"trainer": {**CPU, "limit_val_batches": 0, "use_distributed_sampler": False}, "LOADER": "buckets"}
    first, last = launch(1, stop="0 training 4", **said), launch(2, **said)
    batches = [report["samples"] for report in first.reports + last.reports if report.get("epoch") == 0]
    assert sorted(batches) == [list(range(start, start + 3)) for start in range(0, 60, 3)]


@pytest.mark.parametrize("seed", range(200))
def test_dealing(seed):
    dice = random.Random(seed)
    samples, size, ranks = dice.choices(range(30), k=dice.randint(1, 40)), dice.randint(1, 5), dice.randint(1, 6)
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    used, batch_size = dice.sample(samples, dice.randint(0, len(samples))), dice.choice([size, None])
    hands = [dealing.deal(batches, array("q", used), rank, ranks, batch_size) for rank in range(ranks)]
    assert len({len(hand) for hand in hands} - {0}) == 1
    assert Counter(used) + Counter(sample for hand in hands for batch in hand for sample in batch) >= Counter(samples)
    assert all(len(batches[-1]) <= len(batch) <= size for hand in hands for batch in hand)


@pytest.mark.parametrize(
    ("used", "ranks", "batch_size", "hands"),
    [
        ([0, 1, 2], 1, 2, [[[3, 4], [5, 0]]]),
        ([0, 1, 2, 3, 4], 2, 2, [[[5, 1]], [[0, 2]]]),
        ([0, 1, 2], 1, None, [[[3, 2], [4, 5]]]),
        ([0, 1], 2, 1, [[[2, 3]], [[4, 5]]]),
    ],
)
def test_no_batch_of_one_is_dealt_where_the_loader_has_none(used, ranks, batch_size, hands):
    batches = [[0, 1], [2, 3], [4, 5]]
    assert [dealing.deal(batches, array("q", used), rank, ranks, batch_size) for rank in range(ranks)] == hands
