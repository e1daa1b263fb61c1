"""Import torch without its entry points, then run ours as torch would."""

from importlib.metadata import entry_points
from time import perf_counter

from reporting import report

start = perf_counter()
import torch  # noqa: E402, F401

baseline = perf_counter() - start
(entry,) = entry_points(group="torch.backends", name="lightning_envs")
start = perf_counter()
entry.load()()
report(ours=perf_counter() - start, baseline=baseline)
