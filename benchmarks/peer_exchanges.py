"""The periodic, corner-filling exchange of reflect.py, as each library's own documents write it.

Each function sets up one case and yields the ways in which the library can run it. A library is
credited with its fastest way. Nothing that can be done once is left inside the timed call.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from reflect import C_MODES, by_hand, load_c
from timing import WORLD, Runner, repeat

import middleware as mw


class Case(NamedTuple):
    ndim: int
    size: int
    width: int
    axis: int

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(WORLD.size if d == self.axis else 1 for d in range(self.ndim))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.size * ranks for ranks in self.grid)

    def padded(self) -> np.ndarray:
        return np.zeros((self.size + 2 * self.width,) * self.ndim)


class Way(NamedTuple):
    name: str
    run: Runner
    padded: np.ndarray
    load: Callable[[], None] | None = None
    """For a way that reads the owned cells from elsewhere: moves them there from `padded`."""

    def run_loaded(self, times: int) -> None:
        if self.load:
            self.load()
        self.run(times)


def with_middleware(case: Case) -> Iterator[Way]:
    u = mw.zeros(mw.Template(case.shape, onto=mw.Nodes(case.grid)), shadow=case.width)
    yield Way("reflect", repeat(lambda: u.reflect(periodic=True)), u.padded)


compiled = cache(load_c)


def with_c(case: Case) -> Iterator[Way]:
    c, a = compiled(), case.padded()
    halo = ctypes.c_void_p(c.halo_create(ctypes.c_void_p(a.ctypes.data), *case))
    weakref.finalize(a, c.halo_free, halo)
    for name in "C pack", "C datatype":
        yield Way(name, partial(c.halo_run, halo, C_MODES[name]), a)


def with_mpi4py(case: Case) -> Iterator[Way]:
    a = case.padded()
    yield Way("Sendrecv", repeat(by_hand(a, case.size, case.width, case.axis)), a)


def with_mpiarray(case: Case) -> Iterator[Way]:
    import mpiarray

    u = mpiarray.zeros(case.shape, split=case.axis, halo=case.width, periodic=True)
    yield Way("axis after axis", repeat(u.update_halos), u.local_with_halos)
    yield Way("all at once", repeat(lambda: u.update_halos(wait=False).wait()), u.local_with_halos)


def with_ghex(case: Case) -> Iterator[Way]:
    """GHEX's examples use Fortran order, so it also gets the same memory with the axes reversed."""
    a = case.padded()
    yield Way("C order", repeat(ghex_exchange(a, case)), a)
    reverse = case._replace(axis=case.ndim - 1 - case.axis)
    yield Way("Fortran order", repeat(ghex_exchange(a.T, reverse)), a)


def ghex_exchange(a: np.ndarray, case: Case) -> Callable[[], None]:
    from ghex.context import make_context
    from ghex.structured import regular
    from ghex.structured.cartesian_sets import IndexSpace

    context = make_context(WORLD, thread_safe=False)
    whole = IndexSpace.from_sizes(*case.shape)
    coords = tuple(WORLD.rank % ranks for ranks in case.grid)
    domain = regular.DomainDescriptor(WORLD.rank, whole.decompose(case.grid)[coords].subset["definition"])
    widths = (case.width,) * case.ndim
    halos = regular.HaloGenerator(whole.subset["definition"], widths, (True,) * case.ndim)
    pattern = regular.make_pattern(context, halos, [domain])
    field = regular.make_field_descriptor(domain, a, widths, a.shape)
    communication, buffer = regular.make_communication_object(context), pattern(field)

    def exchange(_keep_alive: object = (pattern, field, a)) -> None:
        communication.exchange(buffer).wait()

    return exchange


def dmda(case: Case) -> Any:
    """PETSc's first axis varies fastest."""
    from petsc4py import PETSc

    return PETSc.DMDA().create(
        sizes=case.shape[::-1],
        proc_sizes=case.grid[::-1],
        boundary_type=("periodic",) * case.ndim,
        stencil_type="box",
        stencil_width=case.width,
        comm=WORLD,
    )


def with_dmda(case: Case) -> Iterator[Way]:
    """`globalToLocal` is the usual call, and `localToLocal` works in place. Both copy the owned cells."""
    da = dmda(case)
    owned, local = da.createGlobalVec(), da.createLocalVec()
    a = local.array.reshape(case.padded().shape)
    inside = a[(slice(case.width, -case.width),) * case.ndim]

    def load() -> None:
        owned.array[:] = inside.ravel()
        a[...] = -1

    yield Way("globalToLocal", repeat(partial(da.globalToLocal, owned, local)), a, load)
    yield Way("localToLocal", repeat(partial(da.localToLocal, local, local)), a)


def with_petsc_scatter(case: Case) -> Iterator[Way]:
    """Not the DMDA's own exchange, but what PETSc can do with a scatter of the shadow cells alone."""
    from petsc4py import PETSc

    da, a = dmda(case), case.padded()
    places = np.arange(a.size).reshape(a.shape) + WORLD.rank * a.size
    owned, sources = da.createGlobalVec(), da.createLocalVec()
    owned.array[:] = places[(slice(case.width, -case.width),) * case.ndim].ravel()
    da.globalToLocal(owned, sources)
    shadow = sources.array != places.ravel()
    source, target = (
        PETSc.IS().createGeneral(cells[shadow].astype(PETSc.IntType), WORLD)
        for cells in (sources.array, places.ravel())
    )
    vector = PETSc.Vec().createWithArray(a, comm=WORLD)
    scatter = PETSc.Scatter().create(vector, source, vector, target)
    yield Way("in place", repeat(partial(scatter.scatter, vector, vector)), a)


# Each library, with the module that it needs.
LIBRARIES: dict[str, tuple[str, Callable[[Case], Iterator[Way]]]] = {
    "middleware": ("middleware", with_middleware),
    "C": ("mpi4py", with_c),
    "mpi4py": ("mpi4py", with_mpi4py),
    "GHEX": ("ghex", with_ghex),
    "mpiarray": ("mpiarray", with_mpiarray),
    "DMDA": ("petsc4py", with_dmda),
    "VecScatter": ("petsc4py", with_petsc_scatter),
}
