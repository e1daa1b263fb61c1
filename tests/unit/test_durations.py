import pytest

from lightning_envs import LaunchError
from lightning_envs.core import settings
from tests.unit.environs import enter

READERS = {
    settings.SAVE_EVERY: settings.save_every,
    settings.STOP_BEFORE: settings.stop_before,
    settings.TIMEOUT: lambda: settings.timeout(1),
}
GOOD = {
    **{"90": 90, "90s": 90, "20m": 1200, "20min": 1200, "1.5h": 5400, "01:30:00": 5400, "1:30:00": 5400},
    **{"20M": 1200, "20 MIN": 1200, " 2 Hours\r\n": 7200, "1h30m": 5400, "1h 30min": 5400, ".5h": 1800, "0.2s": 0.2},
    **{"1d": 86400, "1-12:00:00": 129600, "48:00:00": 172800, "20\N{NO-BREAK SPACE}min": 1200},
}
BAD = ["1:30", "1,5h", "1h30", "0", "0m", "-5m", "5ms", "2mo", "m", "nan", "inf", "30m1h", "5m5m", "1:75:00", "1.2.3s"]


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(("text", "seconds"), GOOD.items())
def test_as_people_type_them(name, text, seconds):
    enter({name: text})
    assert READERS[name]() == seconds


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("text", [*BAD, "9" * 5000 + "s"], ids=lambda text: text[:10])
def test_anything_else_shows_the_forms(name, text):
    enter({name: text})
    with pytest.raises(LaunchError, match=rf"(?s){name}.*90s, 20m, 20min, 1\.5h or 01:30:00"):
        READERS[name]()


@pytest.mark.parametrize(("text", "requeues"), {"": True, "on": True, " OFF ": False, "0": False, "No": False}.items())
def test_the_requeue_switch(text, requeues):
    enter({settings.REQUEUE: text})
    assert settings.requeues() is requeues
