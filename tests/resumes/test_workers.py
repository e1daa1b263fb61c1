"""A worker sends its random states only with the batches that change them."""

import random

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from torch.utils import data

from tests.resumes.attempts import QUIET, Clock, in_peace, interrupted

pytestmark = pytest.mark.filterwarnings("ignore")


def sample(index):
    return index + (random.random() + float(torch.rand(())) if index % 5 == 0 else 0.0)


class Samples(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return sample(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(sample, range(data.get_worker_info().id + 1, 17, 2))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Samples, Stream])
def test_data_that_draws_in_few_batches(dataset, persistent):
    seen = []

    class Model(BoringModel):
        def training_step(self, batch, index):
            seen.append(float(batch))
            return self.layer.weight.sum()

    def script(callback):
        pl.seed_everything(0)
        options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": "fork"}
        trainer = pl.Trainer(max_epochs=2, limit_val_batches=0, callbacks=[callback], **QUIET)
        trainer.fit(Model(), data.DataLoader(dataset(), **options))

    in_peace(script)
    unbroken, seen[:] = list(seen), []
    _, restarts = interrupted(script, Clock([4, 9, 19, 25], hooks=["on_train_batch_end"]))
    assert (restarts, seen) == (4, unbroken)
