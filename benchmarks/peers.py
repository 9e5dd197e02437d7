"""Time `Array.reflect` beside the other libraries that are installed, in one run, and check every result.

    mpiexec -n 2 python benchmarks/peers.py

`ci/peers` installs the libraries, runs this and draws the chart.
"""

from importlib.metadata import version
from importlib.util import find_spec

from mpi4py import MPI
from peer_exchanges import LIBRARIES, Case
from records import record, record_file
from reflect import GRIDS, verify
from timing import race, show


def measure(case: Case, libraries: list[str]) -> dict[str, float]:
    """Microseconds by "library: way", and by library for its fastest way."""
    ways = {f"{name}: {way.name}": way for name in libraries for way in LIBRARIES[name][1](case)}
    micros = race({name: way.run for name, way in ways.items()}, batches=31, batch_s=0.003)
    for name, way in ways.items():
        verify(name, way.run_loaded, way.padded, case.size, case.width, case.axis)
    return micros | {
        name: min(micros[way] for way in ways if way.startswith(f"{name}:")) for name in libraries
    }


def main() -> None:
    path = record_file(__doc__)
    installed = {name: module for name, (module, _) in LIBRARIES.items() if find_spec(module)}
    vendor, release = MPI.get_vendor()
    modules = sorted({"numpy", *installed.values()} - {"middleware"})
    show(f"{vendor} {'.'.join(map(str, release))}, " + ", ".join(f"{m} {version(m)}" for m in modules))
    if missing := LIBRARIES.keys() - installed:
        show(f"Not installed, so left out: {', '.join(sorted(missing))}")
    show("us/exchange", "split", *installed)
    for ndim, size, width in GRIDS:
        for axis in 0, ndim - 1:
            case = Case(ndim, size, width, axis)
            micros = measure(case, list(installed))
            show(f"{size}^{ndim} w{width}", axis, *(micros[name] for name in installed))
            record(path, "peers", case, micros)


if __name__ == "__main__":
    main()
