"""An ordinary Lightning script that knows nothing of lightning_envs. Each process reports what it saw.

TRAINER    JSON keyword arguments for Trainer (or Fabric)
NAMESPACE  pytorch_lightning (default) or lightning.pytorch
API        trainer (default) or fabric
PLUGIN     a class of lightning_envs to pass explicitly
LR         a numeric hyperparameter
MPI4PY     start MPI "before" or "after" training
RUNS       how many Trainers to build and fit in turn (default 1)
"""

import importlib
import json
import os

import reporting
import torch
from torch.utils.data import DataLoader, TensorDataset

NAMESPACE = os.environ.get("NAMESPACE", "pytorch_lightning")
pl = importlib.import_module(NAMESPACE)
SAMPLES = 24
report = {"early_rank_zero": False, "seen": []}


class Regression(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, x):
        report["seen"] += [int(value) for value in x]
        return ((self.weight * x - 3 * x) ** 2).mean()

    def training_step(self, batch, _):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


@pl.utilities.rank_zero_only
def open_experiment():
    """Stands for a tracker's init call, made before any Trainer exists."""
    report["early_rank_zero"] = True


def train():
    options = json.loads(os.environ.get("TRAINER", "{}"))
    if "PLUGIN" in os.environ:
        options["plugins"] = [getattr(importlib.import_module("lightning_envs"), os.environ["PLUGIN"])()]
    report["seen"] = []
    model = Regression(float(os.environ.get("LR", 1e-3)))
    data = DataLoader(TensorDataset(torch.arange(SAMPLES, dtype=torch.float64)), batch_size=SAMPLES)
    if os.environ.get("API") == "fabric":
        module = "lightning.fabric" if NAMESPACE == "lightning.pytorch" else "lightning_fabric"
        runner = importlib.import_module(module).Fabric(**options)
        runner.launch()
        wrapped, optimizer = runner.setup(model, model.configure_optimizers())
        for (x,) in runner.setup_dataloaders(data):
            runner.backward(wrapped(x))
            optimizer.step()
    else:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        runner = pl.Trainer(max_epochs=1, logger=False, **quiet, **options)
        runner.fit(model, data)
    report.update(
        rank=runner.global_rank,
        local_rank=runner.local_rank,
        node_rank=runner.node_rank,
        world_size=runner.world_size,
        weight=model.weight.item(),
        late_rank_zero=bool(pl.utilities.rank_zero_only(lambda: True)()),
    )


def use_mpi(when):
    if os.environ.get("MPI4PY") == when:
        from mpi4py import MPI

        assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size > 1


if __name__ == "__main__":
    use_mpi("before")
    open_experiment()
    for _ in range(int(os.environ.get("RUNS", 1))):
        train()
    use_mpi("after")
    reporting.report(**report)
