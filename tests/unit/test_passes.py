"""Passing over many indices at once leaves a pass as drawing them one by one did."""

import random

import pytest

from lightning_envs.resilience.passes import Pass
from lightning_envs.resilience.randomness import Generators


@pytest.mark.parametrize("most_samples", [0, 700, 10**6])
@pytest.mark.parametrize("kind", [int, str])
def test_passing_over(kind, most_samples):
    dice = random.Random(0)
    batches = [[kind(dice.randrange(999)) for _ in range(dice.randint(1, 9))] for _ in range(350)]
    first, second = (Pass({}, Generators({}, ()), watched_draws=0, most_samples=most_samples) for _ in range(2))
    for batch in batches:
        first.note_index(first.draw(batch.copy))
        first.note_taken(None, check=False)
    second.repeat(first.state())
    remaining = iter(batches)
    while second.pass_over(remaining, len(batches)):
        continue
    assert second.state() == first.state()


def test_it_ends_before_a_draw_that_needs_the_journal():
    current = Pass({}, Generators({}, ()), watched_draws=0)
    current.repeat({**current.state(), "drawn": 10, "journal": {4: {}}})
    batches = iter([[number] for number in range(10)])
    assert [current.pass_over(batches, 10) for _ in range(2)] == [True, False]
    assert (current.drawn, next(batches)) == (4, [4])
