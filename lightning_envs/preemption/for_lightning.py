"""The callback in the `lightning.pytorch` namespace."""

from lightning.pytorch import Callback

from lightning_envs.preemption.callback import PreemptionHooks


class Preemption(PreemptionHooks, Callback):
    pass
