"""Describes the running job. Loading this starts MPI."""

from collections import Counter
from importlib import import_module
from importlib.util import find_spec

from mpi4py import MPI

from ..compat.vendor import is_cuda_aware
from ..context.agreement import gather_objects
from ..context.context import context_of
from ..requests.settings import settings
from ..transfer.hosts import connect

_MOST_HOSTS_NAMED = 8


def thread_level() -> str:
    names = ("THREAD_SINGLE", "THREAD_FUNNELED", "THREAD_SERIALIZED", "THREAD_MULTIPLE")
    return next(name for name in names if getattr(MPI, name) == MPI.Query_thread())


def hosts() -> str:
    """Collective over COMM_WORLD."""
    ranks = Counter(gather_objects(MPI.COMM_WORLD, MPI.Get_processor_name(), "the list of hosts"))
    named = [f"{name} ({count} rank{'s' if count > 1 else ''})" for name, count in ranks.items()]
    return f"{len(ranks)}: {', '.join(named[:_MOST_HOSTS_NAMED])}" + ", ..." * (
        len(named) > _MOST_HOSTS_NAMED
    )


def transports() -> str:
    """Collective over COMM_WORLD."""
    context = context_of(MPI.COMM_WORLD)
    host, size = connect(context), context.size
    mine = sum(host.neighbour(peer, 8) is not None for peer in range(size) if peer != context.rank)
    shared = sum(gather_objects(MPI.COMM_WORLD, mine, "the count of transports")) // 2
    setting = "on" if settings().shared_memory else "off (MIDDLEWARE_SHARED_MEMORY=0)"
    if size == 1:
        return f"shared memory is {setting}; one rank has nobody to talk to"
    by_message = size * (size - 1) // 2 - shared
    return (
        f"shared memory is {setting}; pairs of ranks: {shared} by shared memory, {by_message} by MPI message"
    )


def gpu_support() -> str:
    awareness = {True: "is", False: "is not", None: "does not say whether it is"}[is_cuda_aware()]
    return f"{_devices()}; MPI {awareness} CUDA-aware"


def _devices() -> str:
    if find_spec("cupy") is None:
        return "CuPy is not installed"
    try:
        cupy = import_module("cupy")
        return f"CuPy {cupy.__version__} sees {cupy.cuda.runtime.getDeviceCount()} device(s)"
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds no device ({' '.join(str(error).split())[:200]})"
