"""The script's objects, as one Trainer sees them."""

from typing import Any

from lightning_envs.integration.compat import callbacks, loaders
from lightning_envs.resilience import attributes
from lightning_envs.resilience.randomness import Generators

# Lightning's own table of object ids, which mean nothing in another process.
_IDS = ("module", "_metric_attributes")


class Script:
    """The attributes as they are now. It keeps their values alive, so let it go soon."""

    def __init__(self, trainer: Any) -> None:
        self.owners = callbacks.owners(trainer)
        data = {"data module": trainer.datamodule}
        for stage in (loaders.TRAINING, loaders.VALIDATION):
            data |= {f"{stage} loader {n}": each for n, each in enumerate(loaders.flattened(trainer, stage), 1)}
        datasets = (getattr(each, "dataset", None) for each in data.values())
        modules = attributes.globals_of(*self.owners.values(), trainer.datamodule, *datasets)
        lightnings = {"trainer": trainer, "strategy": trainer.strategy}
        self.roots = {**self.owners, **data, **modules, **lightnings}
        self.slots = [slot for slot in attributes.walk(self.roots, shallow=lightnings) if slot.path[:2] != _IDS]
        self._device = trainer.strategy.root_device

    def generators(self) -> Generators:
        return Generators(self.roots, self.slots, self._device)
