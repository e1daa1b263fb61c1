"""Random scripts, stopped at random hooks, against stock Lightning left in peace: bit for bit.

RESUME_SEEDS=100:400 tries more of them.
"""

import functools
import os
import random

import pytest

from lightning_envs.core import settings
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_run_is_the_unbroken_one(seed, messages):
    """From a periodic save, or else from the script's own checkpoint."""
    choices, peace = random_scripts.choose(seed), Clock()
    if seed % 4 == 0:
        os.environ[settings.SAVE_EVERY] = "0.000001s"
    elif "best" not in choices["callbacks"]:
        choices["callbacks"] = [*dict.fromkeys([*choices["callbacks"], "every" if seed % 4 > 1 else "epochs"])]
    script = functools.partial(random_scripts.script, choices)
    expected = in_peace(script, peace)
    kills = random.Random(seed).sample(range(peace.calls // 2, peace.calls + 1), 2)
    result, restarts = interrupted(script, Clock(kills, kills=True))
    print(choices, sorted(kills), *messages, sep="\n")
    if not restarts:
        pytest.skip("nothing was saved before the kills")
    assert [each for each in messages if "beginning" in each or ("not exact" in each and "checked" not in each)] == []
    assert result == expected
