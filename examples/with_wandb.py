"""One Weights & Biases run for all ranks, which a requeued job goes on with."""

from pytorch_lightning.loggers import WandbLogger
from train import fit

import lightning_envs

fit(logger=WandbLogger(project="example", id=lightning_envs.run_id(), resume="allow"))
