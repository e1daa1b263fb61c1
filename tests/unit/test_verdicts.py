"""From made-up evidence to a report, at sizes and in cases that no real launch here reaches."""

import pytest

from lightning_envs import LaunchError
from lightning_envs.core import settings
from lightning_envs.resilience.watchdog import report, stacks, stragglers, verdict
from tests.unit.environs import enter


def at(line, waits="all_reduce"):
    return {"stack": [["train.py", line, "step"]], "waits": waits}


def silent(why):
    return {"silent": why}


def reported(answers, a_host=1):
    answers = dict(enumerate(answers))
    hosts = {rank: f"n{rank // a_host}" for rank in answers}
    return report.text(verdict.judge(answers, hosts, 0), answers, hosts, 600).splitlines()


@pytest.mark.parametrize(
    ("answers", "start"),
    [
        ([at(1, None)], "Rank 0 on n0 is stuck"),
        ([at(1), at(2, None)], "Rank 1 on n1 is stuck"),
        ([at(1), at(2, None), at(2, None), at(1)], "Ranks 1-2 on n[1-2] each is stuck"),
        ([at(1, None), at(1, None)], "No rank is singled out"),
        ([at(1), at(1), at(1)], "No rank is singled out: all ranks wait in the same"),
        ([at(1), at(2, "barrier")], "No rank is singled out: the ranks are in different"),
        ([at(1), at(2), at(1)], "Rank 1 on n1 has called a collective"),
        ([at(1), silent("gone")], "No rank is singled out: half of the ranks have left"),
        ([at(1), silent("gone"), at(1)], "Rank 1 on n1 has left the loop, or has died"),
        ([at(1), silent("gone"), silent("gone")], "Rank 0 on n0 waits in all_reduce, but the others have left"),
        ([at(1, None), silent("frozen"), at(1)], "Rank 1 on n1 is stopped"),
        ([at(1), silent("unreachable")], "No rank is singled out: n0 and n1 cannot reach each other"),
        ([at(1), silent("unreachable"), silent("unreachable")], "Rank 0 on n0 is cut off"),
        ([{**at(1, None), "worker": 0}] * 2, "No rank is singled out: all ranks wait for their DataLoader"),
    ],
)
def test_the_first_line(answers, start):
    assert reported(answers)[0].startswith(f"Stall: {start}")


def test_two_ranks_that_differ_both_show_their_stacks():
    assert sum("most recent call last" in line for line in reported([at(1), at(2, "barrier")])) == 2


def test_a_large_job_fits_on_a_screen():
    answers = [at(rank % 100) for rank in range(2048)]
    answers[1234] = at(1, None)
    lines = reported(answers, a_host=8)
    assert lines[0].startswith("Stall: Rank 1234 on n154 ")
    assert (len(lines) < 24, max(map(len, lines)) < 240, lines[-1].endswith("in 92 other places")) == (True,) * 3


def arrivals(lateness, clock=0.0):
    """Steps of 0.2 s with three overlapping collectives each."""
    times = {f"0/{3 * step + n}": step / 5 + n / 100 + lateness(step) + clock for step in range(20) for n in range(3)}
    return {"arrivals": times, "now": 10 + clock, "asked": 9.999, "heard": 10.001}


@pytest.mark.parametrize(
    ("third", "share"),
    [
        (arrivals(lambda _: 0.1), 0.6),
        (arrivals(lambda _: 0.005), None),
        (arrivals(lambda step: 0.19 * (step < 8)), None),
        (arrivals(lambda _: 0, clock=0.1), None),
    ],
    ids=["late", "hardly late", "late for a while", "its clock is ahead"],
)
def test_stragglers(third, share):
    found = stragglers.find({0: arrivals(lambda _: 0), 1: arrivals(lambda _: 0), 2: third}, 0, 0.2)
    assert (found and (found.rank, round(found.share, 1))) == (share and (2, share))


@pytest.mark.parametrize(("text", "seconds"), {"": 600, " OFF": None, "0": None, "90S": 90, "1h": 3600}.items())
def test_the_limit_as_typed(text, seconds):
    enter({settings.STALL: text})
    assert settings.stall() == seconds


@pytest.mark.parametrize(
    ("name", "read"), {settings.STALL: settings.stall, settings.ON_STALL: settings.on_stall}.items()
)
def test_bad_settings(name, read):
    enter({name: "kill"})
    with pytest.raises(LaunchError, match=r"or off|report, exit, restart"):
        read()


def test_the_rest_of_an_earlier_dump_is_no_stack(tmp_path):
    frames = '  File "data.py", line 7 in __getitem__\n  File "train.py", line 3 in <module>\n'
    (path := tmp_path / "dump").write_text(frames)
    assert stacks.read_dump(path) == []
    path.write_text(f"Stack (most recent call first):\n{frames}")
    assert stacks.read_dump(path) == [("train.py", 3, "<module>"), ("data.py", 7, "__getitem__")]
