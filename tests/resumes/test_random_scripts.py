"""Random scripts, stopped at random hooks, against stock Lightning left in peace: bit for bit.

RESUME_SEEDS=100:400 tries more of them.
"""

import functools
import os
import random

import pytest

from tests.resumes import random_scripts
from tests.resumes.attempts import Clock, in_peace, interrupted

SEEDS = range(*map(int, os.environ.get("RESUME_SEEDS", "0:30").split(":")))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_an_interrupted_run_is_the_unbroken_one(seed, messages):
    choices, peace = random_scripts.choose(seed), Clock()
    script = functools.partial(random_scripts.script, choices)
    expected = in_peace(script, peace)
    first = random.Random(seed).randrange(1, peace.calls // 2)
    stops = {first, first + 3, *random.Random(seed).sample(range(1, peace.calls), 2)}
    result, restarts = interrupted(script, Clock(stops))
    print(choices, sorted(stops), *messages, sep="\n")
    assert restarts > 0
    assert [message for message in messages if "not exact" in message] == []
    assert result == expected
