"""What a model and its optimizers hold between two batches that their `state_dict` leaves out."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from lightning_envs.resilience import attributes, plain, torch_internals
from lightning_envs.resilience.attributes import Path, Roots, Slot

# A larger buffer that is not saved is a constant, such as a mask.
_MOST_BYTES_A_BUFFER = 2**26
# Room for a layer's running statistics.
_MOST_BYTES_A_SMALL_BUFFER = 2**16


def modes(model: torch.nn.Module) -> dict[str, dict[str, bool]]:
    return {
        "training": {name: module.training for name, module in model.named_modules()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in model.named_parameters()},
    }


def set_modes(model: torch.nn.Module, saved: dict[str, dict[str, bool]]) -> None:
    for flag, things in (("training", model.named_modules()), ("requires_grad", model.named_parameters())):
        for name, thing in things:
            if getattr(thing, flag) != saved[flag].get(name, getattr(thing, flag)):
                setattr(thing, flag, saved[flag][name])


def will_share_buffers(wrapper: object) -> bool | None:
    """Tell whether DDP's next forward pass gives all ranks the buffers of rank 0. None without DDP."""
    if not isinstance(wrapper, DistributedDataParallel):
        return None
    # It does not after a pass whose gradients were not to be reduced, as under manual optimization.
    return bool(wrapper.broadcast_buffers and wrapper.require_forward_param_sync)


def set_will_share_buffers(wrapper: object, will_share: bool | None) -> None:
    if isinstance(wrapper, DistributedDataParallel) and will_share is not None:
        wrapper.require_forward_param_sync = will_share


def own_buffers(model: torch.nn.Module, *, drift: bool) -> dict[str, torch.Tensor]:
    """Those that no checkpoint has, the small ones, which a script may leave out, and all if the ranks' `drift`."""
    unsaved = torch_internals.unsaved_buffers(model)
    return small_buffers(model) | {
        name: buffer
        for name, buffer in model.named_buffers()
        if plain.is_dense(buffer) and (drift or (name in unsaved and buffer.nbytes <= _MOST_BYTES_A_BUFFER))
    }


def small_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = model.named_buffers()
    return {name: each for name, each in buffers if plain.is_dense(each) and each.nbytes <= _MOST_BYTES_A_SMALL_BUFFER}


def tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def set_buffers(model: torch.nn.Module, saved: dict[str, torch.Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in saved:
            plain.fill(buffer, saved[name])


def make_buffers_writable(model: torch.nn.Module) -> None:
    """No load can fill a buffer that was made in inference mode, as in a `validate` before the fit."""
    copies = {each: each.clone() for each in model.buffers() if plain.is_dense(each) and each.is_inference()}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer in copies:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copies[buffer])


def has_cudnn_dropout(model: torch.nn.Module) -> bool:
    """cuDNN keeps a random state of its own for the dropout between an RNN's layers, which torch does not show."""
    layers = (each for each in model.modules() if isinstance(each, torch.nn.RNNBase))
    dropping = (each for each in layers if each.dropout and each.num_layers > 1)
    return any(torch.backends.cudnn.is_acceptable(weight) for each in dropping for weight in each.parameters())


def gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def set_gradients(model: torch.nn.Module, saved: dict[str, torch.Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.grad = saved[name].to(parameter.device) if name in saved else None


def samples(model: torch.nn.Module, is_wanted: Callable[[str], bool]) -> list[torch.Tensor]:
    """A few values of each tensor: enough to notice that the weights were swapped, with no wait for a GPU."""
    named = *model.named_parameters(), *model.named_buffers()
    return [plain.sample(each).clone() for name, each in named if plain.is_dense(each) and is_wanted(name)]


def marks(model: torch.nn.Module, *, with_buffers: bool) -> dict[str, int]:
    """Enough to notice that other weights were loaded than were saved."""
    caches = torch_internals.unsaved_buffers(model)
    named = *model.named_parameters(), *(model.named_buffers() if with_buffers else ())
    return {n: plain.checksum(plain.sample(each)) for n, each in named if plain.is_dense(each) and n not in caches}


@contextlib.contextmanager
def keeping_parameters(model: torch.nn.Module) -> Iterator[None]:
    """`on_load_checkpoint` may replace a parameter, to resize it. Optimizers and DDP already hold the old object."""
    before = dict(model.named_parameters(remove_duplicate=False))
    yield
    for name, new in list(model.named_parameters(remove_duplicate=False)):
        if (old := before.get(name, new)) is not new and plain.is_dense(old) and plain.is_dense(new):
            old.data = new.data.to(old.device)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, old)
            model.get_submodule(owner).to(old.device)


def groups_of(optimizers: list[Any]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def group_names(model: torch.nn.Module, optimizers: Sequence[Any]) -> list[list[list[str | None]]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [[[names.get(id(each)) for each in group["params"]] for group in o.param_groups] for o in optimizers]


def set_groups(model: torch.nn.Module, optimizers: Sequence[Any], saved: list[list[list[str | None]]]) -> None:
    """Give the optimizers the parameter groups that they had. Their settings are for `load_state_dict` to fill in."""
    parameters: dict[str | None, Any] = dict(model.named_parameters())
    for optimizer, groups, now in zip(optimizers, saved, group_names(model, optimizers), strict=False):
        if groups != now and all(name in parameters for group in groups for name in group):
            settings = [*optimizer.param_groups, *optimizer.param_groups[-1:] * len(groups)]
            optimizer.param_groups[:] = [
                {**setting, "params": [parameters[name] for name in group]}
                for setting, group in zip(settings, groups, strict=False)
            ]


def pruned(model: torch.nn.Module) -> dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]]:
    """The unpruned values and the mask of each pruned parameter. A checkpoint may hold only their product."""
    return {
        (prefix, name): (getattr(module, f"{name}_orig").detach(), getattr(module, f"{name}_mask"))
        for prefix, module in model.named_modules()
        for name in torch_internals.pruned_names(module)
    }


def set_pruned(model: torch.nn.Module, saved: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]]) -> None:
    for (prefix, name), (values, mask) in saved.items():
        module = model.get_submodule(prefix)
        if name not in torch_internals.pruned_names(module):
            prune.identity(module, name)
        plain.fill(getattr(module, f"{name}_orig"), values)
        plain.fill(getattr(module, f"{name}_mask"), mask)
        setattr(module, name, getattr(module, f"{name}_orig") * getattr(module, f"{name}_mask"))


def metric_states(slots: Iterable[Slot]) -> dict[Path, dict[str, Any]]:
    """Copies of what the torchmetrics among `slots` have gathered."""
    cls = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {
        path: {
            name: _copied(value)
            for name, value in vars(metric).items()
            # A wrapper such as MinMaxMetric keeps numbers beside its declared states.
            if name in metric._defaults or type(value) in (int, float) or (plain.is_dense(value) and name[0] != "_")
        }
        for path, metric, _ in slots
        # `issubclass` would ask each of the abstract class's hundreds of subclasses.
        if cls in type(metric).__mro__
    }


def set_metric_states(roots: Roots, saved: dict[Path, dict[str, Any]]) -> None:
    for path, state in saved.items():
        if (metric := attributes.find(roots, path)) is not None:
            vars(metric).update({name: _copied(value) for name, value in state.items()}, _computed=None)


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)
