"""A state that is not read again must be the one that reading would give."""

import random

import numpy as np
import pytest

from lightning_envs.resilience import randomness, twisters
from lightning_envs.resilience.randomness import Generators


def set_only_the_normal_of_numpy():
    np.random.set_state({**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": 0.25})


CHANGES = [
    *(int, random.random, lambda: random.gauss(0, 1), lambda: random.seed(3), lambda: random.getrandbits(32 * 624)),
    lambda: random.setstate((*random.getstate()[:2], 0.25)),
    *(np.random.rand, np.random.randn, lambda: np.random.seed(3), lambda: np.random.rand(312)),
    set_only_the_normal_of_numpy,
]


@pytest.fixture(autouse=True)
def own_bit_generator():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937(0))
    yield
    np.random.set_bit_generator(before)


@pytest.mark.parametrize("seed", range(10))
def test_every_change_is_seen(seed):
    dice, generators = random.Random(seed), Generators({}, ())
    for _ in range(200):
        for change in dice.choices(CHANGES, k=dice.randint(0, 2)):
            change()
        assert generators.read() == Generators({}, ()).read()


def test_untouched_ones_are_not_read_again(monkeypatch):
    generators, read = Generators({}, ()), []
    generators.read()
    monkeypatch.setattr(randomness, "_read", read.append)
    generators.read()
    assert [type(each).__name__ for each in read] == ["Generator"]


def test_another_bit_generator_is_read_each_time():
    generators = Generators({}, ())
    generators.read()
    np.random.set_bit_generator(np.random.PCG64(0))
    for _ in range(3):
        np.random.rand()
        assert generators.read() == Generators({}, ()).read()


def test_a_mark_that_misses_a_part_of_the_state_is_not_used(monkeypatch):
    monkeypatch.setattr(twisters, "_mark_numpys", lambda generator: twisters._memory(generator._bit_generator))
    monkeypatch.setattr(twisters, "_mark_pythons", twisters._memory)
    assert (twisters.mark_of(np.random), twisters.mark_of(random)) == (None, None)
