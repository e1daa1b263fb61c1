import json
import subprocess
import sys

import pytest

import lightning_envs
from lightning_envs.cli.doctor import findings, text
from lightning_envs.cli.main import main

SECRETS = "WANDB_API_KEY=hunter2 SLURM_SECRET=hunter2 OMPI_MCA_secret=hunter2"


def test_report(cluster):
    line = f"{SECRETS} TORCH_DEVICE_BACKEND_AUTOLOAD=0 srun -N2 -n4 --ntasks-per-node=2 --time=1-02:04 "
    line += "python -m lightning_envs doctor"
    result = cluster.run(line, SELF_LOOPBACK="1").succeeded()
    for phrase in ("slurm (", "(the first node of the step)", "ms with gloo", "means loopback", "hook did not load"):
        assert phrase in result.stdout
    assert "slurm 1, attempt 1, 1 day, 2:03:" in result.stdout
    assert ["3", "gpu09", "1"] in [row.split()[:3] for row in result.stdout.splitlines()]
    assert result.stdout.endswith('Trainer(accelerator="cpu", devices=2, num_nodes=2, strategy="ddp")\n')
    assert "hunter2" not in result.output
    assert not (cluster.folder / ".lightning_envs").exists()


def test_json(cluster):
    line = f"{SECRETS} mpirun.openmpi -H gpu09,gpu08 -n 2 taskset -c 0 lightning-envs doctor --json"
    result = cluster.run(line).succeeded()
    report = json.loads(result.stdout)
    assert [(rank["rank"], rank["host"], rank["cpus"]) for rank in report["ranks"]] == [
        (0, "gpu09", 1),
        (1, "gpu08", 1),
    ]
    assert (report["ok"], report["launcher"], report["address"]) == (True, "openmpi", "gpu09")
    assert [warning.partition(",")[0] for warning in report["warnings"]] == ["Bound to one core"]
    assert "hunter2" not in result.output


@pytest.mark.parametrize("stream", ["sys.stdout", "io.TextIOWrapper(sys.stdout.buffer)"])
def test_json_stays_alone_though_a_library_writes_until_the_process_ends(stream):
    """As NCCL does under NCCL_DEBUG=INFO."""
    source = f"import atexit, io, os, runpy, sys; sys.stdout = {stream}; atexit.register(os.write, 1, b'closing')"
    source += "; runpy.run_module('lightning_envs', run_name='__main__')"
    command = [sys.executable, "-c", source, "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert (json.loads(done.stdout)["ok"], done.stderr.endswith("closing")) == (True, True)


def test_help_and_version_load_no_torch(cluster):
    line = "python -X importtime -m lightning_envs doctor --help && python -X importtime -m lightning_envs --version"
    result = cluster.run(line).succeeded()
    assert result.stdout.endswith(f"lightning-envs {lightning_envs.__version__}\n")
    assert "| torch\n" not in result.output


@pytest.mark.parametrize("name", ["SAVE_EVERY", "STOP_BEFORE", "STALL", "ON_STALL", "REQUEUE", "RUN_ID"])
def test_it_refuses_the_settings_that_a_fit_would(monkeypatch, capsys, name):
    # `doctor` leaves its error there, and later tests would take this process for a failed one.
    monkeypatch.setattr("sys.last_value", None, raising=False)
    monkeypatch.setenv(f"LIGHTNING_ENVS_{name}", "1:30")
    assert (main(["doctor"]), f"LIGHTNING_ENVS_{name}" in capsys.readouterr().err) == (1, True)


def ranks(hosts, each):
    same = {"cpus": 8, "host_cpus": 8, "cores": 8, "name_is_loopback": False, "hook_loaded": True}
    return [
        {"rank": host * each + i, "host": f"n{host:03}", "local_rank": i, "gpu": f"cuda:{i} A100", **same}
        | {"node_rank": host, "visible_gpus": each}
        | {"versions": {"torch": "2.5" if host == 1 else "2.6"}}
        for host in range(hosts)
        for i in range(each)
    ]


def test_large_jobs_are_folded():
    assert text._rows(ranks(5, 8))[1] == ["8-15", "n001", "0-7", "8", "A100"]
    assert text._rows(ranks(256, 8)) == [["0-2047", "n[000-255]", "0-7", "8", "A100"]]


def test_versions_that_differ():
    assert findings.warnings(ranks(4, 1)) == ["The versions of torch differ: 2.6 on n[000,002-003]; 2.5 on n001."]
