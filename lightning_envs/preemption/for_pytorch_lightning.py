"""The callback in the `pytorch_lightning` namespace."""

from pytorch_lightning import Callback

from lightning_envs.integration.callback import PreemptionHooks


class Preemption(PreemptionHooks, Callback):
    pass
