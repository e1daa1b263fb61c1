"""An ordinary script with dropout and augmentation, which reports its samples and its last weights.

STOP       "RANK HOOK COUNT": that rank signals itself at that call of the hook
LOADER     shuffled, sequential, subset, buckets, stream or stateful
TRAINER    JSON keyword arguments for Trainer
LONG       "rank 0" or "all": whose validation is long. It is late and slow on the rank of STOP
EMPTY      "RANK:LOADER ...": of three streams for validation, these have no batch
GATHER     a collective ends each validation, and the model has no buffers
MANUAL     gradients are gathered by hand
SHARDED    fsdp2, deepspeed (on the CPU), or the name of one of Lightning's strategies
CKPT_PATH  is passed to fit
COMM_HOOK  the name of a DDPCommHookType, which is registered with DDP
HOW        a shell line that STOP runs in place of the signal, in the first attempt only
PAUSE      seconds that each step takes
STASH      a buffer that each rank moves, and that the hooks of a validation keep from DDP
AVERAGES   a callback keeps tensors on the model's device, and does not move them when it loads them
ONLOOKER   rank 0 alone has a callback with validation hooks
NOISE      the model makes a generator on its device at the first batch
RNN        the dropout of an LSTM, which the batch goes through first
EVERY      a ModelCheckpoint saves at every so many steps
"""

import hashlib
import json
import os
import signal
import subprocess
import time

import pytorch_lightning as pl
import torch
from reporting import report
from torch.utils import data

STOPPING_RANK, HOOK, COUNT = os.environ.get("STOP", "0 none 0").split()


class Samples(data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return index, torch.arange(4.0) * index / 60 + torch.rand(4) / 10


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Samples()[n] for n in range(torch.distributed.get_rank(), 60, torch.distributed.get_world_size()))


class Buckets:
    """Batches of samples that are alike, as if in length. Its `batch_size` is only the most that one holds."""

    batch_size = 4

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return (list(range(start, start + 3)) for start in range(0, 60, 3)[rank::ranks])


class Few(data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (Samples()[n] for n in range(self.count))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1)]
        # Only DDP gives all ranks the same buffers, and a sharded checkpoint holds one rank's.
        self.net = torch.nn.Sequential(*layers[:1], *layers[2 if os.environ.keys() & {"SHARDED", "GATHER"} else 1 :])
        self.automatic_optimization = "MANUAL" not in os.environ
        self.calls, self.noise = 0, None
        self.register_buffer("centre", torch.zeros(4) if "STASH" in os.environ else None)
        self.rnn = torch.nn.LSTM(4, 4, 2, dropout=float(os.environ["RNN"])) if "RNN" in os.environ else None

    def configure_model(self):
        if os.environ.get("SHARDED") == "fsdp2":
            from torch.distributed._composable.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_fit_start(self):
        if kind := os.environ.get("COMM_HOOK"):
            from torch.distributed.algorithms.ddp_comm_hooks import DDPCommHookType, register_ddp_comm_hook

            # Lightning registers one only on CUDA.
            register_ddp_comm_hook(DDPCommHookType[kind], self.trainer.strategy.model)

    def reach(self, hook):
        if hook == HOOK and self.global_rank == int(STOPPING_RANK) and not self.trainer.sanity_checking:
            self.calls += 1
            if self.calls == int(COUNT) and "HOW" not in os.environ:
                signal.raise_signal(signal.SIGTERM)
            elif self.calls == int(COUNT) and not os.path.exists("interrupted"):
                subprocess.run(f"touch interrupted; OWN_PID={os.getpid()}; {os.environ['HOW']}", shell=True)

    def loss(self, x):
        if self.centre is not None:
            x = x - (self.centre.lerp_(x.mean(0), 0.5) if self.training else self.centre)
        if "NOISE" in os.environ:
            self.noise = self.noise or torch.Generator(self.device).manual_seed(3)
            x = x + torch.rand(x.shape, generator=self.noise, device=self.device)
        x = self.rnn(x)[0] if self.rnn else x
        return (self.net(x) - x.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, index):
        self.reach("training")
        time.sleep(float(os.environ.get("PAUSE", 0)))
        report(rank=self.global_rank, epoch=self.current_epoch, samples=batch[0].tolist())
        self.log("loss", loss := self.loss(batch[1]), on_step=False, on_epoch=True, sync_dist=True, batch_size=2)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def on_validation_end(self):
        if self.centre is not None:
            self.centre.copy_(self.stash)

    def on_validation_start(self):
        self.stash = None if self.centre is None else self.centre.clone()
        if "LONG" in os.environ and "STOP" in os.environ and self.global_rank == int(STOPPING_RANK):
            time.sleep(3 * (not self.trainer.sanity_checking))

    def validation_step(self, batch, index, dataloader_idx=0):
        self.reach("validation")
        if "LONG" in os.environ and self.calls:
            report(validated=index)
            time.sleep(0.3)
        if "EMPTY" not in os.environ:
            self.log("val", self.loss(batch[1]), sync_dist=True, batch_size=2)

    def on_validation_epoch_end(self):
        if "GATHER" in os.environ:
            self.all_gather(torch.ones(1))

    def on_load_checkpoint(self, checkpoint):
        if rate := os.environ.get("RATE_AT_A_LOAD"):
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = json.loads(rate)[self.global_rank]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)

    def train_dataloader(self):
        kind = os.environ.get("LOADER", "shuffled")
        if kind == "stateful":
            from torchdata.stateful_dataloader import StatefulDataLoader

            return StatefulDataLoader(Samples(), 2, shuffle=True, num_workers=1)
        if kind == "buckets":
            return data.DataLoader(Samples(), batch_sampler=Buckets())
        sampler = data.SubsetRandomSampler(range(60)) if kind == "subset" else None
        dataset = Stream() if kind == "stream" else Samples()
        options = {"pin_memory": torch.cuda.is_available(), "num_workers": int(os.environ.get("WORKERS", 0))}
        return data.DataLoader(dataset, batch_size=2, shuffle=kind == "shuffled", sampler=sampler, **options)

    def val_dataloader(self):
        is_long = os.environ.get("LONG") in ("all", f"rank {self.global_rank}")
        if "EMPTY" in os.environ:
            empty = os.environ["EMPTY"].split()
            return [data.DataLoader(Few(0 if f"{self.global_rank}:{n}" in empty else 12)) for n in range(3)]
        return data.DataLoader(data.Subset(Samples(), range(60 if is_long else 4)), 1 if is_long else 2)


class Averages(pl.Callback):
    def __init__(self):
        self.total, self.many = None, {}

    def on_train_batch_end(self, trainer, module, *_):
        bias = module.net[0].bias.detach()
        self.total = bias.clone() if self.total is None else self.total + bias
        self.many = {f"copy {n}": self.many.get(f"copy {n}", bias) / 2 + bias / 2 for n in range(120)}
        bias += (self.total + self.many["copy 119"]) / 1000

    def state_dict(self):
        return {"total": self.total, "many": self.many}

    def load_state_dict(self, state):
        self.total, self.many = state["total"], state["many"]


def sharded_strategy(kind):
    if kind == "fsdp2":
        return pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    if kind != "deepspeed":
        return kind

    import deepspeed

    # It would be compiled, only to make the all-reduce faster.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    class DeepSpeedOnTheCpu(pl.strategies.DeepSpeedStrategy):
        """Lightning insists on CUDA, which DeepSpeed itself does not."""

        def setup_environment(self):
            pl.strategies.DDPStrategy.setup_environment(self)

        def setup_distributed(self):
            self.parallel_devices = [torch.device("cpu", index) for index in range(2)]
            super().setup_distributed()

    return DeepSpeedOnTheCpu(stage=2, process_group_backend="gloo", logging_batch_size_per_gpu=2)


if __name__ == "__main__":
    pl.seed_everything(1)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 2}
    options |= json.loads(os.environ.get("TRAINER", "{}"))
    if "SHARDED" in os.environ:
        options["strategy"] = sharded_strategy(os.environ["SHARDED"])
    if "EVERY" in os.environ:
        saving = pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=int(os.environ["EVERY"]))
        options |= {"enable_checkpointing": True, "callbacks": [saving]}
    if "AVERAGES" in os.environ:
        options["callbacks"] = [*options.get("callbacks", ()), Averages()]
    if "ONLOOKER" in os.environ and os.environ["RANK"] == "0":
        hooks = dict.fromkeys(("on_validation_start", "on_validation_end"), lambda *_: None)
        options["callbacks"] = [*options.get("callbacks", ()), pl.callbacks.LambdaCallback(**hooks)]
    trainer, model = pl.Trainer(**options), Model()
    trainer.fit(model, ckpt_path=os.environ.get("CKPT_PATH"))
    values = [getattr(each, "to_local", each.clone)().tolist() for each in model.state_dict().values()]
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    report(rank=trainer.global_rank, weights=hashlib.sha256(repr(values).encode()).hexdigest(), metrics=metrics)
