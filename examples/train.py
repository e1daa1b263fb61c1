"""An ordinary Lightning script. It never imports lightning_envs, and says nothing about devices or nodes.

python train.py
torchrun --standalone --nproc-per-node=2 train.py
srun --nodes=2 --ntasks-per-node=4 python train.py
"""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        x, y = batch
        loss = torch.nn.functional.mse_loss(self.layer(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def fit(**options):
    x = torch.linspace(-1, 1, 256).unsqueeze(1)
    model = Line()
    trainer = pl.Trainer(max_epochs=10, log_every_n_steps=1, enable_progress_bar=False, **options)
    trainer.fit(model, DataLoader(TensorDataset(x, 3 * x + 1), batch_size=16, shuffle=True))
    slope, offset = model.layer.weight.item(), model.layer.bias.item()
    print(f"rank {trainer.global_rank} of {trainer.world_size} learned y = {slope:.2f} x + {offset:.2f}\n", end="")


if __name__ == "__main__":
    fit(logger=False, enable_checkpointing=False)
