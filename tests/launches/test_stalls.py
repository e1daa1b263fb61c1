"""The watchdog and `status`, on three ranks under real Slurm."""

import json
import re

import pytest

slow = pytest.mark.slow
LIMIT = 4
WATCHED = {"LIGHTNING_ENVS_STALL": f"{LIMIT}s"}
EXITS = {**WATCHED, "LIGHTNING_ENVS_ON_STALL": "exit"}
SRUN = "srun -N3 -n3 $RUN"
BATCH = 'sbatch-requeued -N3 -n3 --wrap "srun $RUN"'
STATUS = "lightning-envs status --json >status.json"
CUT_OFF = "ip link set eth0 down"
FAULTS = {
    "sleep": ("sleep", 1, "stuck in its own work", "in misbehave", {}),
    "sleep on rank 0": ("sleep", 0, "stuck in its own work", "in misbehave", {}),
    "sleep in test": ("sleep", 2, "stuck in its own work", "in misbehave", {"STAGE": "test"}),
    "sleep in predict": ("sleep", 2, "stuck in its own work", "in misbehave", {"STAGE": "predict"}),
    "sleep in a plain loop": ("sleep", 1, "stuck in its own work", "in own_loop", {"STAGE": "loop"}),
    "sleep in prepare_data": ("prepare", 1, "stuck in its own work", "in prepare_data", {}),
    "worker": ("worker", 2, "DataLoader worker 0", "in __getitem__", {}),
    "spawned worker": ("worker", 2, "DataLoader worker 0", "in __getitem__", {"WORKERS": "spawn"}),
    "gil": ("gil", 1, "holds the GIL", "in misbehave", {}),
    "gil on rank 0": ("gil", 0, "holds the GIL", "in misbehave", {}),
    "stop": ("stop", 2, "is stopped", "waiting in gloo:", {}),
    "stop on rank 0": ("stop", 0, "is stopped", "waiting in gloo:", {}),
    "cut off": (CUT_OFF, 1, "cut off from the network", "waiting in gloo:", {}),
    "cut off on rank 0": (CUT_OFF, 0, "cut off from the network", "waiting in gloo:", {}),
    "collective": ("collective", 1, "collective that the others have not", "in misbehave", {}),
}
QUICK = ("worker", "gil on rank 0")


def run_of(cluster):
    (run,) = json.loads((cluster.folder / "status.json").read_text())["runs"]
    return run


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else slow) for name in FAULTS])
def test_the_culprit_is_named_in_time_and_no_process_is_left(cluster, name):
    fault, rank, why, shown, more = FAULTS[name]
    line = f"{SRUN} && exit; sleep 1; pgrep -af 'stalling[.]py' >left; {STATUS}; false"
    result = cluster.run(line, "stalling.py", env={**EXITS, "FAULT": fault, "CULPRIT": rank, **more})
    verdicts = re.findall("Stall: .*", result.failed_with(shown).output)
    assert len(verdicts) == 1, result.output
    assert re.match(f"Stall: Rank {rank} on gpu{8 + rank:02} .*{why}", verdicts[0]), result.output
    assert (cluster.folder / "left").read_text() == ""
    if more.get("STAGE") not in ("test", "predict"):
        notes = [json.loads(path.read_text()) for path in cluster.folder.rglob("*.stall-*.json")]
        # The worker sticks two batches before its rank waits for it.
        assert LIMIT - 1 < min(note["reported"] for note in notes) - result.reports[0]["fault"] < LIMIT + 3
        assert run_of(cluster)["state"] == "stalled"


@slow
def test_a_stopped_rank_is_killed_though_the_judges_scancel_reaches_no_other_node(cluster):
    """That is so by chance when scancel dies with the judge. Here, the judge's host has no route to a slurmd."""
    line = f"ssh gpu09 ip rule add to $(getent hosts gpu08 | cut -d' ' -f1) dport 6818 prohibit && {SRUN}"
    result = cluster.run(line, "stalling.py", env={**EXITS, "FAULT": "stop", "CULPRIT": 0}, timeout=60)
    result.failed_with("task 0: Killed")


@slow
@pytest.mark.parametrize(
    "env",
    [
        pytest.param({"FAULT": "slow"}, id="a slow validation and a slow save"),
        pytest.param({"STAGE": "loop"}, id="long work after a plain loop"),
        pytest.param({"FAULT": "touch suspend"}, id="suspended"),
    ],
)
def test_no_false_alarm(cluster, env):
    suspend = "until [ -e suspend ]; do sleep 0.1; done; scontrol suspend 1; sleep 12; scontrol resume 1"
    result = cluster.run(f"({suspend}) & {SRUN}", "stalling.py", env={**EXITS, **env}).succeeded()
    assert not re.search("Stall|Straggler|watchdog", result.output)


@slow
def test_suspensions_do_not_disturb_ranks_that_are_busy_in_python(cluster):
    script = """
import os, pathlib, lightning_envs
def deep(levels):
    return deep(levels - 1) if levels else 0
lightning_envs.init_process_group()
lightning_envs.should_stop()
pathlib.Path(f"pid-{os.environ['RANK']}").write_text(f"{os.getpid()}\\n")
while not os.path.exists("done") and not lightning_envs.should_stop():
    deep(400)
print("dumped", sum(path.stat().st_size for path in pathlib.Path().glob(".lightning_envs/stacks/*/*")), flush=True)
"""
    suspend = "for _ in 1 2 3 4 5; do kill -STOP $(cat pid-*); sleep 2.5; kill -CONT $(cat pid-*); sleep 0.5; done"
    line = f"(until [ -s pid-0 -a -s pid-1 ]; do sleep 0.1; done; {suspend}; touch done) & srun -N2 -n2 $RUN"
    result = cluster.run(line, script, env={**EXITS, "LIGHTNING_ENVS_STALL": "2s"}).succeeded()
    assert result.stdout.count("dumped 0") == 2


@slow
def test_a_stall_that_clears(cluster):
    result = cluster.run(f"{SRUN} && {STATUS}", "stalling.py", env={**WATCHED, "FAULT": "nap"}).succeeded()
    assert (result.output.count("Stall: Rank 1"), result.output.count("The stall is over")) == (1, 1)
    assert (run_of(cluster)["state"], round(run_of(cluster)["seconds"]["stalls"])) in [("finished", 8), ("finished", 9)]


@slow
def test_a_straggler_is_named_once(cluster):
    result = cluster.run(SRUN, "stalling.py", env={"FAULT": "straggler", "CULPRIT": 2}).succeeded()
    (cost,) = re.findall(r"Straggler: rank 2 on gpu10 .* for (\d+) ms", result.output)
    assert 60 < int(cost) < 140


@pytest.mark.parametrize(
    ("fault", "ends"),
    [
        pytest.param("sleep", ["stalled", "finished"]),
        pytest.param("kill -USR1 $OWN_PID", ["warned", "finished"], marks=slow),
        pytest.param("scancel $SLURM_JOB_ID; sleep 1", ["terminated"], marks=slow),
        pytest.param("error", ["error"], marks=slow),
        pytest.param("scancel --signal=KILL $SLURM_JOB_ID.$SLURM_STEP_ID", ["vanished"], marks=slow),
        pytest.param(f"{STATUS}", ["running"], marks=slow),
    ],
)
def test_status_after_each_ending(cluster, fault, ends):
    env = {**WATCHED, "LIGHTNING_ENVS_ON_STALL": "restart", "LIGHTNING_ENVS_SAVE_EVERY": "0.1s", "FAULT": fault}
    result = cluster.run(f"{BATCH}; [ -e status.json ] || {STATUS}", "stalling.py", env=env).succeeded()
    run = run_of(cluster)
    assert [(each["job"], each["hosts"], each["end"]) for each in run["attempts"]] == [
        ("1", "gpu[08-10]", end) for end in ends
    ], result.output
    assert (run["state"], "requeue_checkpoints" in run["checkpoint"], 0 < run["goodput"] < 1) == (ends[-1], True, True)
    if len(ends) > 1:
        assert 0 < run["attempts"][1]["from_step"] <= run["attempts"][0]["to_step"] < run["step"] == 40
    assert not any("secret" in path.read_text() for path in cluster.folder.glob(".lightning_envs/history/*"))


@slow
def test_a_job_that_always_stalls_is_not_restarted_for_ever(cluster):
    env = {**WATCHED, "LIGHTNING_ENVS_ON_STALL": "restart", "FAULT": "sleep", "ALWAYS": 1}
    result = cluster.run(f"{BATCH}; lightning-envs status", "stalling.py", env=env, timeout=300).succeeded()
    assert (result.output.count("Requeueing job"), "saved no further step" in result.output) == (3, True)
    assert result.stdout.endswith("--exclude=gpu09\n")
