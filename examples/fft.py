"""A 3-D FFT over pencils: transform the axis that a rank holds whole, then redistribute.

Run as `mpiexec -n 4 python examples/fft.py [--size 64]`. It checks itself against `np.fft.fftn`.
"""

import argparse

import numpy as np

import middleware as mw


class PencilFFT:
    """`pencils[k]` is whole along axis k. Values go in at `pencils[2]`; the spectrum is in `pencils[0]`."""

    def __init__(self, shape: tuple[int, int, int], nodes: mw.Nodes) -> None:
        dists = [["*" if axis == whole else "balanced" for axis in range(3)] for whole in range(3)]
        self.pencils = [mw.zeros(mw.Template(shape, dist, nodes), complex) for dist in dists]

    def forward(self) -> None:
        self._sweep(np.fft.fft, (2, 1, 0))

    def backward(self) -> None:
        self._sweep(np.fft.ifft, (0, 1, 2))

    def _sweep(self, transform, axes: tuple[int, ...]) -> None:
        previous = None
        for axis in axes:
            pencil = self.pencils[axis]
            if previous is not None:
                mw.gmove(pencil, previous)
            transform(pencil.local, axis=axis, out=pencil.local)
            previous = pencil


def signal(i: np.ndarray, j: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.sin(0.3 * i + 0.01 * j * k) + 1j * np.cos(0.2 * j - 0.05 * i * k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="cells along the first axis")
    size = parser.parse_args().size
    shape = (size, size + 1, size + 2)

    nodes = mw.Nodes((-1, -1))
    fft = PencilFFT(shape, nodes)
    values, spectrum = fft.pencils[2], fft.pencils[0]
    values.local[...] = signal(*values.indices())
    fft.forward()
    found = spectrum.gather()
    fft.backward()
    returned = values.gather()

    if nodes.rank == 0:
        original = signal(*np.indices(shape, sparse=True))
        expected = np.fft.fftn(original)
        error = np.abs(found - expected).max() / np.abs(expected).max()
        drift = np.abs(returned - original).max()
        print(f"{shape} on {nodes.shape} nodes: {error:.1e} from np.fft.fftn, {drift:.1e} after a round trip")
        if not (error < 1e-12 and drift < 1e-12):
            raise SystemExit("the distributed FFT differs from the serial one")


if __name__ == "__main__":
    main()
