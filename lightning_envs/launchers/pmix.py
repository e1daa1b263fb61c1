"""Ask Open MPI where its ranks run, through ctypes and without mpi4py."""

import atexit
import ctypes
import os
import re
import socket
from collections.abc import Iterator

from lightning_envs.core import processes, program

_STRING = 3
_NAME_BYTES = 256


class _ProcessId(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * _NAME_BYTES), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def hosts_by_rank(count: int) -> list[str] | None:
    """Return the hosts of the first `count` ranks, or None if PMIx is not to be had. No other rank takes part."""
    library = _load("libpmix.so.2")
    if library is None:
        return None
    # With any other store, or once this is unset again, the user's later MPI_Init aborts.
    os.environ["PMIX_MCA_gds"] = "hash"  # noqa: SIM112
    process = _ProcessId()
    if library.PMIx_Init(ctypes.byref(process), None, ctypes.c_size_t(0)) != 0:
        return None
    try:
        hosts = []
        for process.rank in range(count):
            value = ctypes.POINTER(_Value)()
            status = library.PMIx_Get(
                ctypes.byref(process), b"pmix.hname", None, ctypes.c_size_t(0), ctypes.byref(value)
            )
            if status != 0 or value.contents.type != _STRING:
                break
            hosts.append(os.fsdecode(value.contents.string))
        return hosts or None
    finally:
        library.PMIx_Finalize(None, ctypes.c_size_t(0))


def first_host_through_mpi() -> str | None:
    """For builds that hide PMIx inside libmpi. Every rank must take part."""
    library = _load("libmpi.so.40")
    if library is None or _flag(library.MPI_Finalized):
        return None
    if not _flag(library.MPI_Initialized):
        library.MPI_Init(None, None)
        # Not sooner: MPI cannot be started twice, and the user may want it.
        atexit.register(_finalize, library, os.getpid())
    name = ctypes.create_string_buffer(os.fsencode(socket.gethostname()), _NAME_BYTES)
    byte, world = (ctypes.byref(ctypes.c_char.in_dll(library, s)) for s in ("ompi_mpi_byte", "ompi_mpi_comm_world"))
    library.MPI_Bcast(name, _NAME_BYTES, byte, 0, world)
    return os.fsdecode(name.value)


def _flag(query: "ctypes._NamedFuncPointer") -> bool:
    answer = ctypes.c_int()
    query(ctypes.byref(answer))
    return bool(answer.value)


def _finalize(library: ctypes.CDLL, pid: int) -> None:
    # Finalizing waits for all ranks, so a failed rank leaves it out and mpirun ends the job.
    if os.getpid() == pid and not program.failed() and not _flag(library.MPI_Finalized):
        library.MPI_Finalize()


def _load(name: str) -> ctypes.CDLL | None:
    for path in _paths(name):
        try:
            return ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        except OSError:
            continue
    return None


def _paths(name: str) -> Iterator[str]:
    """The running mpirun's own copy first."""
    if folder := os.environ.get("OMPI_LIBDIR_LOC"):
        yield os.path.join(folder, name)
    daemon = next((parent for _, parent in processes.lineage() if "OMPI_COMM_WORLD_RANK" not in parent.environ), None)
    if daemon is not None:
        for folder in dict.fromkeys(re.findall(r" (/.*)/lib(?:pmix|open-pal)[^/\n]*$", daemon.read("maps"), re.M)):
            yield os.path.join(folder, name)
    yield name
