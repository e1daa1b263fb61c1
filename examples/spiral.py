"""An ordinary Lightning script with shuffling, dropout, and augmentation in workers. It saves its final weights."""

import sys
import time

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Spirals(Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        arm, radius = index % 2, torch.tensor(index / len(self))
        angle = 6 * radius + torch.pi * arm
        return radius * torch.stack([angle.cos(), angle.sin()]) + 0.02 * torch.randn(2), arm


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))

    def training_step(self, batch):
        points, arms = batch
        # As if the model were large.
        time.sleep(0.05)
        loss = nn.functional.cross_entropy(self.net(points), arms)
        if self.trainer.is_global_zero and self.global_step % 20 == 0:
            print(f"step {self.global_step}: loss {loss:.4f}", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Classifier()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=6, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(model, DataLoader(Spirals(), batch_size=32, shuffle=True, num_workers=1))
    if trainer.is_global_zero:
        torch.save(model.state_dict(), sys.argv[1])
