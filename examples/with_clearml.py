"""One ClearML task for all ranks. Rank 0 creates it, and every rank knows its id."""

from clearml import Task
from train import fit

import lightning_envs

task_id = lightning_envs.share("clearml", lambda: Task.init(project_name="example", task_name="line").id)
print(f"ClearML task {task_id}\n", end="")
fit()
