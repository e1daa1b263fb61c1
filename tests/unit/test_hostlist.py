import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_envs import LaunchError, expand_hostlist
from lightning_envs.launchers.hostlist import compress_hosts, compress_numbers, first_host


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("login", "login"),
        ("n[08-11]", "n08 n09 n10 n11"),
        ("n[8-011]", "n8 n9 n10 n11"),
        ("n[001-2]", "n001 n002"),
        ("n[1,01,001]", "n1 n01 n001"),
        ("n[3,1-2,2]", "n3 n1 n2 n2"),
        ("gpu-a100-[1-2],cpu7", "gpu-a100-1 gpu-a100-2 cpu7"),
        ("a[1-2][3-4]", "a13 a14 a23 a24"),
        ("a[1-2]b[1-2]c[1-2]", "a1b1c1 a1b1c2 a2b1c1 a2b1c2 a1b2c1 a1b2c2 a2b2c1 a2b2c2"),
        ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        (" a,,b\tc\r\nd ", "a b c d"),
        ("", ""),
    ],
)
def test_expands(text, names):
    assert expand_hostlist(text) == names.split()


@pytest.mark.parametrize(
    "text",
    [
        *("n[3-1]", "n[]", "n[1,]", "n[a-c]", "n[1-5/2]", "n[1-]", "n1]", "n[1-2", "n[[1]]", "a,[", "n[0-65536]"),
        *("a[0-999]b[0-999],c", "a[0-9999]" * 20, "n[" + "9" * 5000 + "]", "x" * 5000 + "[", "n[\u0661]"),
    ],
    ids=lambda text: text[:20],
)
def test_refuses(text):
    with pytest.raises(LaunchError, match="not a valid host list"):
        expand_hostlist(text)


@given(st.text("ab1-90,[] "))
def test_any_text_expands_or_is_refused(text):
    try:
        names = expand_hostlist(text)
    except LaunchError:
        return
    assert not any(set(name) & set("[], ") for name in names)
    if names:
        assert first_host(text) == names[0]


@given(st.sets(st.from_regex(r"[a-c]{1,2}(-[0-9]x)?[0-9]{0,3}", fullmatch=True)))
def test_compressing_loses_nothing(names):
    assert sorted(expand_hostlist(compress_hosts(names))) == sorted(names)


def test_ranges_are_compact():
    assert compress_numbers([7, 0, 1, 2, 3]) == "0-3,7"
    assert compress_hosts(["gpu09", "gpu10", "gpu08", "login"]) == "login,gpu[08-10]"


def test_agrees_with_scontrol(cluster):
    pick = random.Random(0)

    def group():
        lows = [pick.randrange(120) for _ in range(pick.randint(1, 2))]
        return ",".join(f"{low:0{pick.randint(1, 3)}}-{low + pick.randrange(3)}" for low in lows)

    def item():
        return "".join(f"{pick.choice(['n', 'r-', 'gpu'])}[{group()}]" for _ in range(pick.randint(1, 4)))

    texts = [",".join(item() for _ in range(pick.randint(1, 2))) for _ in range(60)]
    line = "; ".join(f"scontrol show hostnames {json.dumps(text)} | xargs -s 999999" for text in texts)
    shown = cluster.run(f"srun true; {line}").succeeded().stdout.splitlines()
    assert [names.split() for names in shown] == [expand_hostlist(text) for text in texts]
