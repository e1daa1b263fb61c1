"""Each task spawns one child that trains, and gets its weights back."""

import pytorch_lightning as pl
import reporting
from pytorch_lightning.demos.boring_classes import BoringModel

if __name__ == "__main__":
    model = BoringModel()
    before = model.layer.weight.sum().item()
    trainer = pl.Trainer(strategy="ddp_spawn", devices=1, num_nodes=2, max_steps=3, logger=False)
    trainer.fit(model)
    reporting.report(rank=trainer.global_rank, before=before, after=model.layer.weight.sum().item())
