"""Run shell lines on a throwaway cluster, and collect what the processes report."""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
BIN = Path(sys.executable).parent
OPENMPI5 = Path(sys.prefix, "openmpi5")
INTEL_MPI = Path(sys.prefix, "intel-mpi")
GRID_ENGINE = Path(sys.prefix, "grid-engine")
_PATH = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("slurmd", "slurmctld", "srun", "mpirun.openmpi", "mpiexec.hydra", "ip", "nft", "unshare", "script")
_LAUNCHER_PREFIXES = (
    *("SLURM", "OMPI_", "PMI", "TORCHELASTIC_", "MASTER_", "LIGHTNING_ENVS", "LOCAL_", "BAGUA_", "FLUX_", "PBS_"),
    *("PALS_", "LSB_", "LSF_", "JSM_", "SGE_", "KUBERNETES_", "PET_", "VC_", "JOB_COMPLETION_", "SM_", "TRAINING_JOB_"),
    *("CLOUD_ML_", "CLUSTER_SPEC", "AZUREML_", "AWS_BATCH_", "SKYPILOT_"),
)


def without_launchers(environ):
    generic = ("RANK", "WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "WORKER", "NUM_WORKERS")
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(_LAUNCHER_PREFIXES) and name not in generic
    }


@functools.cache
def why_unavailable():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"the test cluster needs {', '.join(missing)}: run tests/cluster/install-launchers as root"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "true"], timeout=30).returncode:
        return "the test cluster needs root, to make network namespaces"
    return None


def bagua_launcher():
    """Bagua's package needs a GPU to import, but its real launcher runs as a lone file."""
    folder = Path(sys.prefix, "bagua-launcher")
    if not (folder / "launch.py").exists():
        with tempfile.TemporaryDirectory() as download:
            options = "--no-deps --only-binary=:all: --python-version 3.9 --platform manylinux2014_x86_64"
            command = [sys.executable, "-m", "pip", "download", "-q", *options.split(), "-d", download]
            subprocess.run([*command, "bagua-cuda117==0.9.3.dev6"], check=True, timeout=600)
            source = zipfile.ZipFile(next(Path(download).glob("*.whl"))).read("bagua/distributed/launch.py")
        folder.mkdir(exist_ok=True)
        # Imported by the launcher, and gone from current setuptools.
        (folder / "pkg_resources.py").touch()
        (folder / "launch.py").write_bytes(source)
    return folder / "launch.py"


class Hang(AssertionError):
    pass


@dataclass
class Result:
    code: int
    stdout: str
    # Both streams, and the output files of batch jobs.
    output: str
    seconds: float
    reports: list

    def succeeded(self):
        assert self.code == 0, self.output
        return self

    def failed_with(self, *phrases):
        assert self.code != 0, self.output
        for phrase in phrases:
            assert phrase in self.output, f"{phrase!r} is not in:\n{self.output}"
        return self

    def by_rank(self, field):
        return [report[field] for report in sorted(self.reports, key=lambda report: report["rank"])]


class Cluster:
    """In a shell line, `$RUN` starts the script, `$BAGUA` is Bagua's launcher, and `$INTEL` goes before Intel MPI's.

    Slurm or Grid Engine is started if the line has one of their commands.
    """

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.python = python

    def run(self, line, script=None, *, env=None, timeout=180, **cluster):
        """`script` is a file of tests/scripts, a path, or Python source. `env` reaches it even through ssh."""
        reports = self.folder / "reports.jsonl"
        reports.write_text("")
        names = {"RUN": str(self._runner(script, {"REPORTS": reports, **(env or {})}))} if script else {}
        if "$BAGUA" in line:
            names["BAGUA"] = f"{sys.executable} {bagua_launcher()}"
        if "$INTEL" in line:
            names["INTEL"] = f"env I_MPI_ROOT={INTEL_MPI} PATH={INTEL_MPI}/bin:/run/minicluster/bin:{_PATH}"
        if not any(word in line for word in ("srun", "sbatch", "salloc")):
            cluster = {"NO_SLURM": "1", **cluster}
        environ = {**without_launchers(os.environ), "PATH": _PATH, "HOME": str(self.folder), **cluster, **names}
        environ = {name: value for name, value in environ.items() if value}
        command = [
            TESTS / "cluster/minicluster",
            *(["env", f"GRID_ENGINE={GRID_ENGINE}", TESTS / "cluster/grid-engine"] if "qsub" in line else []),
            "bash",
            "-c",
            f"{{ {line}\n}} && exit; status=$?; cluster-state >&2; exit $status",
        ]
        start = time.monotonic()
        with open(self.folder / "stdout", "w") as stdout, open(self.folder / "stderr", "w") as stderr:
            try:
                code = subprocess.run(
                    command,
                    env=environ,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                raise Hang(f"no end in {timeout} s:\n{self._output()}") from None
        return Result(
            code,
            (self.folder / "stdout").read_text(),
            self._output(),
            time.monotonic() - start,
            [json.loads(line) for line in reports.read_text().splitlines()],
        )

    def _runner(self, script, env):
        path = script if isinstance(script, Path) else TESTS / "scripts" / script.splitlines()[0]
        if isinstance(script, str) and not script.endswith(".py"):
            path = self.folder / "script.py"
            path.write_text(script)
        env = {"OMP_NUM_THREADS": 1, "PYTHONPATH": TESTS / "scripts", "PYTHONUNBUFFERED": 1, **env}
        exports = "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in env.items())
        runner = self.folder / "run"
        runner.write_text(f'#!/bin/bash\n{exports}exec {self.python} {path} "$@"\n')
        runner.chmod(0o755)
        return runner

    def _output(self):
        paths = [self.folder / "stdout", self.folder / "stderr", *sorted(self.folder.glob("*.out"))]
        return "".join(path.read_text(errors="replace") for path in paths)
