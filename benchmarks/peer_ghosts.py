"""Time `reflect` over an index list beside PETSc's star forest and GHEX's unstructured exchange.

    mpiexec -n 2 python benchmarks/peer_ghosts.py

Each library is set up once, as its own documents write it, and is credited with its fastest way.
"""

import ctypes
import weakref
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
from ghosts import MESHES, PEER, wanted_rows, with_ghosts
from mpi4py import MPI
from peer_exchanges import Way
from records import record, record_file
from timing import WORLD, address, load_c, race, repeat, show

compiled = cache(load_c)


def with_middleware(owned: int, wanted: np.ndarray, width: int) -> Iterator[Way]:
    u = with_ghosts(owned, wanted, width)
    yield Way("reflect", repeat(u.reflect), u.padded)


def with_c(owned: int, wanted: np.ndarray, width: int) -> Iterator[Way]:
    c, a = compiled("ghosts.c"), np.zeros((owned + len(wanted), width))
    c.ghosts_create.restype = ctypes.c_void_p
    ghosts = ctypes.c_void_p(c.ghosts_create(address(a), owned, width, address(wanted), len(wanted), PEER))
    weakref.finalize(a, c.ghosts_free, ghosts)
    yield Way("packing loop", partial(c.ghosts_run, ghosts), a)


def with_petsc(owned: int, wanted: np.ndarray, width: int) -> Iterator[Way]:
    """The star forest itself, with a row as its unit; and the ghosted vector, which is built on one."""
    from petsc4py import PETSc

    a, unit = np.zeros((owned + len(wanted), width)), MPI.DOUBLE.Create_contiguous(width).Commit()
    roots, leaves = a[:owned], a[owned:]

    def broadcast(forest: PETSc.SF) -> None:
        forest.bcastBegin(unit, roots, leaves, MPI.REPLACE)
        forest.bcastEnd(unit, roots, leaves, MPI.REPLACE)

    for kind in "basic", "neighbor":
        forest = PETSc.SF().create(WORLD)
        forest.setType(kind)
        forest.setGraph(owned, None, np.stack([np.full_like(wanted, PEER), wanted], 1).astype(PETSc.IntType))
        forest.setUp()
        yield Way(kind, repeat(partial(broadcast, forest)), a)
    rows = (PEER * owned + wanted).astype(PETSc.IntType)
    vector = PETSc.Vec().createGhostWithArray(rows, a.reshape(-1), (owned * width, None), width, WORLD)
    yield Way("ghostUpdate", repeat(vector.ghostUpdate), a)


def with_ghex(owned: int, wanted: np.ndarray, width: int) -> Iterator[Way]:
    from ghex import unstructured
    from ghex.context import make_context

    context, needed = make_context(WORLD, thread_safe=False), (PEER * owned + wanted).tolist()
    held = [*range(WORLD.rank * owned, (WORLD.rank + 1) * owned), *needed]
    domain = unstructured.DomainDescriptor(WORLD.rank, held, list(range(owned, len(held))))
    pattern = unstructured.make_pattern(context, unstructured.HaloGenerator.from_gids(needed), [domain])
    for order in "CF":
        a = np.zeros((len(held), width), order=order)
        field = unstructured.make_field_descriptor(domain, a)
        communication = unstructured.make_communication_object(context)
        buffer = pattern(field)

        def exchange(by=communication, buffer=buffer, _keep_alive=(context, domain, pattern, field)) -> None:
            by.exchange(buffer).wait()

        yield Way(f"{order} order", repeat(exchange), a)


# Each library, with the module that it needs.
LIBRARIES = {
    "middleware": ("middleware", with_middleware),
    "C": ("mpi4py", with_c),
    "PetscSF": ("petsc4py", with_petsc),
    "GHEX": ("ghex", with_ghex),
}


def measure(owned: int, count: int, width: int, libraries: list[str]) -> dict[str, float]:
    wanted = wanted_rows(owned, count)
    ways = {
        f"{name}: {way.name}": way for name in libraries for way in LIBRARIES[name][1](owned, wanted, width)
    }
    micros = race({name: way.run for name, way in ways.items()}, batches=31, batch_s=0.003)
    whole = np.arange(2.0 * owned * width).reshape(2, owned, width)
    for name, way in ways.items():
        way.padded[:owned], way.padded[owned:] = whole[WORLD.rank], -1
        way.run(1)
        np.testing.assert_array_equal(way.padded[owned:], whole[PEER, wanted], name)
    return micros | {
        name: min(micros[way] for way in ways if way.startswith(f"{name}:")) for name in libraries
    }


def main() -> None:
    path = record_file(__doc__)
    installed = [name for name, (module, _) in LIBRARIES.items() if find_spec(module)]
    if missing := LIBRARIES.keys() - installed:
        show(f"Not installed, so left out: {', '.join(sorted(missing))}")
    show("ghost rows", "doubles", *installed)
    for case in MESHES:
        micros = measure(*case, installed)
        show(*case[1:], *(micros[name] for name in installed))
        record(path, "ghosts", case, micros)


if __name__ == "__main__":
    main()
