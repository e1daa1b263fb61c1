"""The examples in the docs run."""

import re
import shutil

import pytest

from tests.cluster.harness import ROOT, TESTS, bagua_launcher
from tests.launches.test_requeue import TO_THE_BATCH_SHELL, TO_THE_STEPS, assert_resumed_exactly
from tests.launches.test_training import require_torchrun_option

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = "".join(path.read_text() for path in ROOT.glob("examples/*.py"))
# What each process must report, by the first phrase that its block has.
WORLD_SIZES = {
    "independent": (1, 1),
    **dict.fromkeys(["--ntasks-per-node=2", "-n 4", "--nnodes=2 --nproc-per-node=2"], (4,) * 4),
    **dict.fromkeys(["--standalone --nproc-per-node=2", "--nproc_per_node=2", "WORLD_SIZE=2"], (2, 2)),
}


def blocks(language, pages=PAGES):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in pages
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
        # The set-up commands are `make` targets, or are tested with the packaging.
        if not re.search(r"^(make|pip) ", block, re.MULTILINE)
    ]


def test_python_blocks(cluster):
    """Excerpts of examples/ are run with their scripts."""
    sources = [block.values[0] for block in blocks("python") if block.values[0] not in EXAMPLES]
    script = f"for source in {sources!r}:\n    exec(source, {{}})\nprint('all ran', force=True)"
    result = cluster.run("torchrun --standalone --nproc-per-node=2 --no-python $RUN", script).succeeded()
    assert result.stdout.count("all ran") == 2


def test_the_examples_that_need_nothing_else(cluster):
    result = cluster.run("torchrun --standalone --nproc-per-node=2 --no-python $RUN", ROOT / "examples/train.py")
    assert result.succeeded().stdout.count("of 2 learned y = 3.00 x + 1.00") == 2
    result = cluster.run("srun -N2 -n3 $RUN", ROOT / "examples/plain_pytorch.py")
    assert result.succeeded().stdout == "3 ranks summed 0..99 to 4950\n"


def test_the_demo(cluster):
    shown = cluster.run("$RUN", ROOT / "examples/demo.py").succeeded().output
    assert re.search("Saved step .*Resuming .*The weights equal .*terminated.*finished", shown, re.DOTALL), shown
    assert not re.search("srun|1 nodes", shown), shown


@pytest.mark.slow
@pytest.mark.parametrize(
    "block", blocks("bash", [page for page in PAGES if page.stem not in ("requeue", "endings", "clusters")])
)
def test_shell_blocks(cluster, block):
    shutil.copy(ROOT / "examples/train.py", cluster.folder)
    if "bagua" in block:
        block = block.replace("-m bagua.distributed.launch", str(bagua_launcher()))
    (cluster.folder / "batch").write_text(block)
    result = cluster.run("sbatch-wait batch" if "#SBATCH" in block else block).succeeded()
    if "doctor" in block:
        assert "This launch implies" in result.stdout
    else:
        sizes = tuple(map(int, re.findall(r"of (\d) learned y = 3.00 x \+ 1.00", result.output)))
        assert sizes == next(expected for phrase, expected in WORLD_SIZES.items() if phrase in block)


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("bash", [ROOT / "docs/requeue.md"]))
def test_requeue_scripts(cluster, block):
    if "torchrun" in block:
        require_torchrun_option("--signals-to-handle")
    for name, source in {"train.py": "preemptible.py", "reporting.py": "reporting.py"}.items():
        shutil.copy(TESTS / "scripts" / source, cluster.folder / name)
    (cluster.folder / "batch").write_text(block)
    send = TO_THE_BATCH_SHELL if "B:USR1" in block else TO_THE_STEPS
    result = cluster.run(f"SIGNAL='{send}' REPORTS=$PWD/reports.jsonl sbatch-requeued batch").succeeded()
    assert_resumed_exactly(result, 2 if "--nodes=2" in block else 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]
