"""A loop that owns its state: Fabric's if $FABRIC is set, else a plain one. Rank 1 runs $SIGNAL at step 10."""

import os
import subprocess
import time

import lightning_fabric
import torch
from reporting import report

import lightning_envs

torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
if "FABRIC" in os.environ:
    fabric = lightning_fabric.Fabric()
    fabric.launch()
    model, optimizer = fabric.setup(net, optimizer)
    rank, backward, save = fabric.global_rank, fabric.backward, fabric.save
else:
    rank, backward = lightning_envs.init_process_group().rank, torch.Tensor.backward
    model, save = torch.nn.parallel.DistributedDataParallel(net), lambda path, state: rank or torch.save(state, path)

path, first = lightning_envs.run_dir("runs") / "state.pt", 0
if path.exists():
    state = torch.load(path)
    net.load_state_dict(state["net"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"]

for step in range(first, 40):
    if lightning_envs.should_stop():
        report(rank=rank, stopped=step)
        save(path, {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
        lightning_envs.requeue()
    if "SIGNAL" in os.environ and not first and step >= 10:
        if (step, rank) == (10, 1):
            # A signal to the whole step may kill its sender too.
            subprocess.run(f"OWN_PID={os.getpid()}; {os.environ['SIGNAL']}", shell=True, check=False)
        time.sleep(0.25)
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    optimizer.zero_grad()
    backward((model(x) - x.sum(1, keepdim=True)).square().mean())
    optimizer.step()
report(rank=rank, first=first, weights=net.weight.tolist())
