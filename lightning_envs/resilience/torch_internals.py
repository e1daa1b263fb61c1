"""All of torch's private names that we use: a DataLoader's iterator, DDP's reducer, the flight recorder and saving."""

import contextlib
import ctypes
import functools
import inspect
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import torch
from torch import serialization
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import BasePruningMethod
from torch.utils.data import DataLoader, _utils, dataloader, get_worker_info

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_CHUNK_BYTES = 2**20
_ITERATOR_NAMES = {
    *("_base_seed", "_collate_fn", "_index_sampler", "_sampler_iter", "_num_yielded", "_next_index", "_reset"),
    *("_get_data", "_try_put_index", "_prefetch_factor", "_tasks_outstanding", "_worker_queue_idx_cycle"),
    *("_shutdown_workers", "_shutdown", "create_fetcher"),
}


class Tagged(NamedTuple):
    """A batch on its way from a worker. Pinning memory keeps a named tuple whole."""

    batch: Any
    worker: int
    # The worker's random state after this batch, and with its first batch of a pass also the one before that pass.
    after: bytes
    opening: bytes | None


class Listener:
    """Hears all that one iterator does. This one hears it after the recorder is gone."""

    def restarting(self, restart: Callable[[], None]) -> None:
        restart()

    def next_index(self, draw: Callable[[], Any]) -> Any:
        return draw()

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        return batch.batch if isinstance(batch := fetch(), Tagged) else batch

    def arrived(self, tagged: Tagged) -> None:
        pass


def missing_names() -> set[str]:
    """The names that we need in a DataLoader's iterators, and that this torch lacks."""
    kinds = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
    if gone := {name for name in (*kinds, "_BaseDataLoaderIter", "_DatasetKind") if not hasattr(dataloader, name)}:
        return gone
    classes = [base for kind in kinds for base in getattr(dataloader, kind).__mro__]
    functions = [inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each)]
    return _ITERATOR_NAMES - {name for function in functions for name in function.__code__.co_names}


def is_known(loader: object) -> bool:
    """Tell whether the loader iterates in torch's or torchdata's way."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name).__module__.startswith(("torch.utils.data.", "torchdata.stateful_dataloader."))
        for name in ("__iter__", "_get_iterator")
    )


def is_loader_iterator(cls: type) -> bool:
    return issubclass(cls, getattr(dataloader, "_BaseDataLoaderIter", ()))


def around_worker_starts(wrap: Callable[[Any], Any], cls: Any = DataLoader) -> None:
    """Cover torch's loader and every subclass that starts workers its own way, such as torchdata's."""
    if (start_workers := vars(cls).get("_get_iterator")) and not hasattr(start_workers, "protects_workers"):
        cls._get_iterator = wrap(start_workers)
        cls._get_iterator.protects_workers = True
    for subclass in cls.__subclasses__():
        around_worker_starts(wrap, subclass)


def around_batches(around: Callable[[Callable[[Any], Any], Any], Any]) -> None:
    cls: Any = getattr(dataloader, "_BaseDataLoaderIter", None)
    if cls is not None and not hasattr(fetch := cls.__next__, "is_watched"):
        cls.__next__ = functools.wraps(fetch)(lambda iterator: around(fetch, iterator))
        cls.__next__.is_watched = True


def worker_pids(iterator: Any) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def awaited_worker(iterator: Any) -> tuple[int, int] | None:
    """The number and the pid of the worker whose batch is next."""
    task = getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None))
    return (task[0], worker_pids(iterator)[task[0]]) if task else None


def recorded_collectives() -> list[dict[str, Any]]:
    """This process's latest, oldest first. Older releases of torch record only NCCL's, and only on request."""
    c10d = getattr(torch._C, "_distributed_c10d", None)
    dumps = [getattr(c10d, name) for name in ("_dump_fr_trace", "_dump_nccl_trace") if hasattr(c10d, name)]
    traces = [pickle.loads(dump(includeCollectives=True, includeStackTraces=False, onlyActive=False)) for dump in dumps]
    return sorted(
        (each for trace in traces for each in trace.get("entries", ())), key=lambda each: each["time_created_ns"]
    )


def has_started_workers() -> bool:
    return bool(getattr(_utils.signal_handling, "_SIGCHLD_handler_set", False))


def terminate_workers_by_sigkill(iterator: Any) -> None:
    """Ours ignore SIGTERM. torch's own handler for it does no more cleaning up than SIGKILL."""
    owner = weakref.ref(iterator)

    def kill(process: "weakref.ref[Any]") -> None:
        # Or torch would report the death as a fault.
        if getattr(watcher := owner(), "_worker_pids_set", False):
            _utils.signal_handling._remove_worker_pids(id(watcher))
            vars(watcher)["_worker_pids_set"] = False
        getattr(process(), "kill", lambda: None)()

    for worker in getattr(iterator, "_workers", ()):
        if (process := getattr(worker, "_popen", None)) is not None:
            process.terminate = functools.partial(kill, weakref.ref(process))


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def lasting_iterator(loader: Any) -> Any:
    """The iterator that `iter(loader)` will use again, if there is one."""
    is_kept = loader.persistent_workers or getattr(loader, "_initial_iter_for_state_dict", False)
    return loader._iterator if is_kept else None


def drop_iterator(loader: Any) -> None:
    if (iterator := lasting_iterator(loader)) is not None:
        getattr(iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None
        vars(loader).update(dict.fromkeys(vars(loader).keys() & {"_initial_iter_for_state_dict"}, False))


def open_tapped(loader: Any, listener: Listener, collate: Any, seed: int | None) -> "Tapped":
    """Call `iter(loader)`. New workers get `collate` in place of the loader's function, and `seed` if it is given."""
    base, construct = dataloader._BaseDataLoaderIter, dataloader._BaseDataLoaderIter.__init__

    def construct_tapped(iterator: Any, its_loader: Any) -> None:
        construct(iterator, its_loader)
        if its_loader is loader:
            _tap(iterator, listener)
            iterator._collate_fn = collate
            iterator._base_seed = iterator._base_seed if seed is None else seed

    if (lasting := lasting_iterator(loader)) is not None:
        _tap(lasting, listener)
    # The constructor starts the workers and feeds them, so there is no later moment.
    base.__init__ = construct_tapped  # type: ignore[method-assign,assignment]
    try:
        iterator: Any = iter(loader)
    finally:
        base.__init__ = construct  # type: ignore[method-assign]
    tapped: Tapped = iterator
    return tapped


def _tap(iterator: Any, listener: Listener) -> None:
    if not isinstance(iterator, Tapped):
        iterator.__class__ = _tapped_class(iterator.__class__)
        iterator._read_ahead = deque()
    # Workers end with the last reference to their iterator, so there must be no circle through the loader.
    iterator._listener = weakref.ref(listener)


@functools.cache
def _tapped_class(cls: type) -> type:
    return type(cls.__name__, (Tapped, cls), {})


class Tapped:
    """Mixed into the class of one iterator."""

    _listener: Callable[[], Listener | None]
    _read_ahead: deque[Any]

    @property
    def listener(self) -> Listener:
        return Listener() if (listener := self._listener()) is None else listener

    def _reset(self: Any, loader: Any, first_iter: bool = False, **options: Any) -> None:
        restart = functools.partial(super()._reset, loader, first_iter, **options)  # type: ignore[misc]
        if first_iter:
            restart()
        else:
            self.listener.restarting(restart)

    def _next_index(self: Any) -> Any:
        return self.listener.next_index(super()._next_index)  # type: ignore[misc]

    def __next__(self: Any) -> Any:
        return self.listener.next_batch(super().__next__)  # type: ignore[misc]

    def _get_data(self: Any) -> Any:
        return self._read_ahead.popleft() if self._read_ahead else self._receive()

    def _receive(self: Any) -> Any:
        _, data = result = super()._get_data()  # type: ignore[misc]
        # torchdata sends the batch in a tuple with its own state.
        if isinstance(tagged := data[0] if type(data) is tuple and data else data, Tagged):
            self.listener.arrived(tagged)
        return result

    def read_ahead(self: Any) -> bool:
        """Wait for one more result of a worker, and keep it for its turn. Tell whether one was due."""
        if is_due := not self._shutdown and len(self._read_ahead) < self._tasks_outstanding:
            self._read_ahead.append(self._receive())
        return is_due

    def seed(self: Any) -> int:
        return int(self._base_seed)

    def reopen_sampler(self: Any) -> None:
        self._sampler_iter = iter(self._index_sampler)

    def draw(self: Any) -> Any:
        """Take an index from the sampler, past the listener."""
        return super()._next_index()  # type: ignore[misc]

    def go_on_from(self: Any, batch: int) -> None:
        """Feed workers that have had no index yet. Batch k goes to worker k modulo their number."""
        self._num_yielded = batch
        if self._num_workers:
            for _ in range(batch % self._num_workers):
                next(self._worker_queue_idx_cycle)
            for _ in range(self._prefetch_factor * self._num_workers):
                self._try_put_index()


def before_each_pass(call: Callable[[], None]) -> None:
    """In a worker: have `call` run whenever it is about to iterate over its dataset."""
    kind: Any = dataloader._DatasetKind
    create = kind.create_fetcher

    def create_after_call(how: int, dataset: Any, *args: Any) -> Any:
        # A loader that the dataset makes for itself is not the worker's.
        if dataset is getattr(get_worker_info(), "dataset", None):
            call()
        return create(how, dataset, *args)

    kind.create_fetcher = staticmethod(create_after_call)


def bucket_order(model: Any) -> list[str] | None:
    """The parameters' names in the order of DDP's buckets, if it has rearranged those. All ranks call this."""
    if not isinstance(model, DistributedDataParallel):
        return None
    # The next forward pass would do this.
    if model.reducer._rebuild_buckets():
        model._has_rebuilt_buckets = True
    if not model._has_rebuilt_buckets:
        return None
    return reduced_parameters(model)


def has_comm_hook_state(model: Any) -> bool:
    """A hook that keeps nothing is given None, or the process group."""
    hooks = getattr(model, "_comm_hooks", ()) if isinstance(model, DistributedDataParallel) else ()
    return any(not isinstance(state, torch.distributed.ProcessGroup | None) for _, state in hooks)


def arrange_buckets(model: Any, order: list[str]) -> None:
    """DDP takes the order in which gradients first arrive, so send it zeros in that order. All ranks call this."""
    parameters = dict(model.module.named_parameters())
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    for name in order:
        with _requiring_grad(parameters[name]):
            parameters[name].backward(torch.zeros_like(parameters[name]))
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    model.zero_grad()


def reduced_parameters(model: Any) -> list[str]:
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    return [names[id(each)] for bucket in model.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()]


@contextlib.contextmanager
def _requiring_grad(parameter: torch.Tensor) -> Iterator[None]:
    before, parameter.requires_grad = parameter.requires_grad, True
    try:
        yield
    finally:
        parameter.requires_grad = before


def unsaved_buffers(model: torch.nn.Module) -> set[str]:
    """The names of the buffers that `state_dict` leaves out."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in getattr(module, "_non_persistent_buffers_set", ())
    }


def inner_schedulers(scheduler: object) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", None) or ())


def pruned_names(module: torch.nn.Module) -> list[str]:
    return [hook._tensor_name for hook in module._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def version(tensor: torch.Tensor) -> int | None:
    """Rises with each change in place."""
    return None if tensor.is_inference() else tensor._version


def tensor_chunks(tensor: torch.Tensor) -> Iterator[bytes]:
    """Its bytes. torch's own way needs numpy, and ctypes takes less than 2 GiB at a time."""
    dense = tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.detach().cpu().contiguous()
    size = dense.numel() * dense.element_size()
    for offset in range(0, size, _CHUNK_BYTES):
        yield ctypes.string_at(dense.data_ptr() + offset, min(size - offset, _CHUNK_BYTES))


def save_records(state: object, write: Callable[[str, Any, int], None]) -> None:
    """Do as `torch.save`, but hand `write` the name, content and size of each record of the file."""
    serialization._save(state, SimpleNamespace(write_record=write), pickle, serialization.DEFAULT_PROTOCOL, False)


@contextlib.contextmanager
def record_writer(file: IO[bytes]) -> Iterator[Callable[[str, Any, int], None]]:
    with serialization._open_zipfile_writer(file) as archive:
        yield archive.write_record
