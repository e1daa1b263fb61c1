"""Outside packages on disk."""

import os
import re
import subprocess
import sys
import textwrap

from tests.cluster.harness import ROOT


def from_the_guide(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/adding-a-launcher.md").read_text(), re.DOTALL)[1]


def install_the_guides_example(folder):
    """Return the folder to put on PYTHONPATH."""
    (folder / "source").mkdir()
    (folder / "source/acme_launcher.py").write_text(from_the_guide("python"))
    (folder / "source/pyproject.toml").write_text(from_the_guide("toml"))
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site"]
    subprocess.run([*command, folder / "source"], check=True, timeout=600)
    return folder / "site"


def lay_out(folder, module, source, **groups):
    """Write what pip would leave, and put it on PYTHONPATH. Each group maps names to classes of the module."""
    site = folder / "site"
    (metadata := site / f"{module}-1.dist-info").mkdir(parents=True)
    (site / f"{module}.py").write_text(textwrap.dedent(source))
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[lightning_envs.{group}]\n" + "".join(f"{name} = {module}:{cls}\n" for name, cls in entries.items())
            for group, entries in groups.items()
        )
    )
    os.environ["PYTHONPATH"] = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    return site


def acme(rank=1, size=2, local_rank=1, **more):
    place = {"ACME_RANK": rank, "ACME_SIZE": size, "ACME_LOCAL_RANK": local_rank}
    return {name: str(value) for name, value in {**place, "ACME_HEAD": "localhost", "ACME_JOB": 1, **more}.items()}
