"""The callback in the `lightning.pytorch` namespace."""

from lightning.pytorch import Callback

from lightning_envs.integration.callback import PreemptionHooks


class Preemption(PreemptionHooks, Callback):
    pass
