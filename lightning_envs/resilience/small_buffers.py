"""Take a model's small buffers back to an earlier moment, however they were changed since."""

import torch

from lightning_envs.resilience import model_state, plain


class SmallBuffers:
    def __init__(self, model: torch.nn.Module) -> None:
        buffers = model_state.small_buffers(model)
        self.names = set(buffers)
        modules = dict(model.named_modules())
        self._kept = [
            (modules[owner], attribute, buffer, buffer.detach().clone())
            for name, buffer in buffers.items()
            for owner, _, attribute in [name.rpartition(".")]
            if owner in modules
        ]

    def put_back(self) -> None:
        """It writes into no memory, since a buffer may share a weight's by now."""
        for owner, attribute, buffer, value in self._kept:
            if (buffer.shape, plain.checksum(buffer)) != (value.shape, plain.checksum(value)):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data = value.clone()
            if getattr(owner, attribute, None) is not buffer:
                setattr(owner, attribute, buffer)
