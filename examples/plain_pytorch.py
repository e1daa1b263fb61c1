"""No Lightning: a process group, and an IterableDataset divided among ranks and workers."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import lightning_envs


class Numbers(IterableDataset):
    def __iter__(self):
        index, count = lightning_envs.shard()
        return iter(range(index, 100, count))


if __name__ == "__main__":
    launch = lightning_envs.init_process_group(quiet=True, seed=0)
    total = torch.tensor(sum(DataLoader(Numbers(), batch_size=None, num_workers=2)))
    total = total.cuda() if dist.get_backend() == "nccl" else total
    dist.all_reduce(total)
    print(f"{launch.world_size} ranks summed 0..99 to {total.item()}")
