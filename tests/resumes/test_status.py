"""The history of real fits in this process, and the watchdog of a single rank."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_envs.cli.main import main
from lightning_envs.core import settings
from lightning_envs.resilience.watchdog import evidence
from tests.conftest import forget_everything
from tests.resumes.test_stopping import Model, interrupt, train
from tests.resumes.test_time_limits import at_step
from tests.unit.environs import batch, enter

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def status(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["status", *arguments]) == 0
        return capsys.readouterr()

    return run


def runs(status):
    return json.loads(status("--json").out)["runs"]


def history():
    return sorted(Path(".lightning_envs/history").glob("*.json"))


def write(name, **fields):
    fit = {"number": 1, "from_step": 0, "to_step": 100, "saved_step": 60, "began": 120, "ended": 230, "saving": 10}
    record = {
        **{"format": 1, "run": "r", "scheduler": "slurm", "job": "7", "attempt": 0, "hosts": "n1", "ranks": 1},
        **{"process": ["n1", 1, 1.0], "submitted": 50, "job_started": 100, "started": 105, "seen": 230},
        **{"fits": [{**fit, **fields.pop("fit", {})}], "earlier_fits": 0, "checkpoints": [], "end": None},
        "is_final": True,
    }
    Path(".lightning_envs/history").mkdir(parents=True, exist_ok=True)
    Path(f".lightning_envs/history/{name}.json").write_text(
        json.dumps(record | fields | {"noted": (record | fields)["started"]})
    )


def test_a_warned_run_and_its_resume(status):
    interrupt(Model(signal_at=("train", 3)))
    train(Model())
    assert runs(status)[0]["state"] == "running"
    forget_everything()
    (run,) = runs(status)
    assert [(each["job"], each["from_step"], each["to_step"], each["end"]) for each in run["attempts"]] == [
        ("77", 0, 3, "warned"),
        ("77", 3, 18, "finished"),
    ]
    assert (run["state"], run["step"], run["seconds"]["lost"], Path(run["checkpoint"]).is_file()) == (
        "finished",
        18,
        0,
        True,
    )
    assert f"{run['id']}: finished at step 18" in status().out


@pytest.mark.parametrize(("name", "end"), [("SIGUSR1", "warned"), ("SIGTERM", "terminated")])
def test_a_loop_that_stops_and_exits_has_not_finished(status, name, end):
    source = f"import signal, lightning_envs as le; le.should_stop(); signal.raise_signal(signal.{name})"
    done = subprocess.run([sys.executable, "-c", f"{source}; raise SystemExit(le.should_stop())"], timeout=120)
    assert (done.returncode, runs(status)[0]["state"]) == (1, end)


def test_where_the_time_went(status):
    write("r.a")
    later = {"from_step": 50, "to_step": 150, "began": 320, "ended": 420, "saving": 0}
    write("r.b", attempt=1, submitted=230, job_started=300, started=301, seen=425, end="finished", fit=later)
    (run,) = runs(status)
    assert run["seconds"] == {
        "queue": 120,
        "start_up": 40,
        "kept": 150,
        "lost": 50,
        "saving": 10,
        "stalls": 0,
        "other": 5,
    }
    assert (run["goodput"], [each["end"] for each in run["attempts"]]) == (0.588, ["vanished", "finished"])
    assert f"[{'.' * 19}{'-' * 7}{'#' * 24}{'x' * 8}so]" in status().out


@pytest.mark.parametrize("content", ["", '{"format": 1, "run', "[]", '{"format": 9}', None])
def test_a_damaged_file_is_named_and_the_rest_is_shown(status, content):
    write("r.a")
    write("bad.b", fits=[{}]) if content is None else Path(".lightning_envs/history/bad.b.json").write_text(content)
    said = status()
    assert ("r: vanished" in said.out, "bad.b.json" in said.err) == (True, True)


@pytest.mark.parametrize("number", [float("inf"), float("nan"), 10**400])
def test_a_number_out_of_range_is_damage(status, number):
    write("r.a", fit={"ended": number})
    assert "r.a.json is damaged" in status().err


def test_a_kill_between_two_stages_is_no_finish(status):
    write("r.a", end="finished", is_final=False)
    assert runs(status)[0]["state"] == "vanished"


def test_our_save_stands_in_for_a_checkpoint_that_the_script_deleted(status):
    train(Model(), callbacks=[ModelCheckpoint("saved", every_n_train_steps=4)], enable_checkpointing=True)
    forget_everything()
    (scripts,) = Path("saved").iterdir()
    assert runs(status)[0]["checkpoint"] == str(scripts.absolute())
    scripts.unlink()
    assert "/step-" in runs(status)[0]["checkpoint"]


def test_control_characters_do_not_reach_the_terminal(status):
    write("r.a", run="r\x1b[2J", hosts="n\x07\x9b\n", job="\ud800")
    assert all(line.isprintable() for option in ([], ["--json"]) for line in status(*option).out.split("\n"))


def test_a_thousand_runs_without_torch():
    for number in range(1000):
        write(f"r{number}.a", run=f"r{number}")
    source = "import sys; from lightning_envs.cli.main import main; main(['status']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=60).stdout
    assert (output.count("vanished at step 100"), output.split()[-1]) == (1000, "False")


def test_a_folder_with_no_runs_and_one_that_is_missing(status):
    assert (runs(status), "No runs" in status().out, main(["status", "missing"])) == ([], True, 2)


def test_no_secret_is_kept(tmp_path):
    enter({"TOKEN": "hunter2"})
    interrupt(Model(signal_at=("train", 3)), default_root_dir=f"memory://me:hunter2@{tmp_path.name}")
    assert [("model.ckpt" in path.read_text(), "hunter2" in path.read_text()) for path in history()] == [(True, False)]


def test_with_no_launcher_nothing_is_written():
    for name in batch():
        del os.environ[name]
    train(Model())
    assert os.listdir() == ["bin"]


def test_training_goes_on_where_nothing_can_be_written():
    Path(".lightning_envs").mkdir()
    Path(".lightning_envs/history").touch()
    assert len(train(Model()).seen) == 18


@pytest.mark.parametrize("limit", ["1s", "off"])
def test_a_single_rank_is_watched(messages, status, limit):
    enter({settings.STALL: limit})
    train(Model(), callbacks=[at_step(3, lambda: time.sleep(2.5))])
    expected = ["Stall: Rank 0 on", "The stall is ove"] * (limit != "off")
    assert [message[:16] for message in messages] == expected
    assert len(runs(status)[0]["attempts"][0]["stalls"]) == len(expected) // 2


def test_a_caller_named_save_hides_no_stall(messages):
    def train_and_save():
        train(Model(), callbacks=[at_step(3, lambda: time.sleep(2.5))])

    enter({settings.STALL: "1s"})
    train_and_save()
    assert messages[0].startswith("Stall")


def test_an_upload_is_no_stall(messages):
    def save_to_a_server():
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            sink, end = server.accept()[0], time.monotonic() + 5
            while time.monotonic() < end:
                client.sendall(bytes(2**15))
                sink.recv(2**15, socket.MSG_WAITALL)
                time.sleep(0.001)

    enter({settings.STALL: "1s"})
    train(Model(), callbacks=[at_step(3, save_to_a_server)])
    assert messages == []


def test_a_program_that_prepares_the_data_is_no_stall(messages):
    class Downloading(Model):
        def prepare_data(self):
            source = "import os, time\nfor _ in range(30): os.write(1, bytes(2**20)); time.sleep(0.1)"
            subprocess.run([sys.executable, "-c", source], stdout=subprocess.DEVNULL, check=True)

    enter({settings.STALL: "1.5s"})
    train(Downloading())
    assert messages == []


def test_a_fault_in_the_watchdog_is_a_warning(messages, monkeypatch):
    monkeypatch.setattr(evidence.Witness, "of_stall", lambda *_: 1 / 0)
    enter({settings.STALL: "1s", settings.ON_STALL: "exit"})
    assert len(train(Model(), callbacks=[at_step(3, lambda: time.sleep(2))]).seen) == 18
    assert ["goes on without it: ZeroDivisionError" in message for message in messages] == [True]
