"""Train a convolutional network on an image that is split over the ranks, with PyTorch.

    mpiexec -n 4 python examples/denoise.py

Each rank has the whole network and a block of the image. The first steps are compared with a serial run,
which uses no MPI. The picture goes to denoise.png.
"""

import argparse
import sys
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from torch.nn.functional import pad
from tqdm import tqdm

import middleware as mw
import middleware.torch as mt

torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)  # the ranks share the cores
CHANNELS, NOISE, STEPS_COMPARED = (1, 8, 8, 8, 1), 0.25, 10


class Denoiser(torch.nn.Module):
    """`halo` gives a tensor of (batch, channels, rows, columns) one more cell on each side of the image."""

    def __init__(self, halo):
        super().__init__()
        torch.manual_seed(0)  # so that all ranks start alike
        self.halo = halo
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(*pair, 3) for pair in pairwise(CHANNELS))

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(self.halo(x)).tanh()
        return self.layers[-1](self.halo(x))


def images(size):
    """Some discs, and a batch of noisy copies, of which the last is not trained on."""
    rng, (x, y) = np.random.default_rng(0), np.indices((size, size)) / size
    discs = [
        level * (np.hypot(x - a, y - b) < 0.06 + radius / 6) for a, b, radius, level in rng.random((12, 4))
    ]
    clean = np.max(discs, axis=0)
    return clean, clean + NOISE * rng.standard_normal((3, 1, size, size))


def training(network, noisy, clean, cells, summed):
    """Yields the loss of each step. `summed` adds a pytree of tensors over the ranks."""
    parameters = list(network.parameters())
    optimizer = torch.optim.Adam(parameters, lr=0.01)
    while True:
        share = ((network(noisy) - clean) ** 2).sum() / (len(noisy) * cells)
        loss, gradients = summed((share.detach(), torch.autograd.grad(share, parameters)))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        yield loss.item()


def draw(panels, losses, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(12, 3.2), layout="constrained")
    *frames, curve = figure.subplots(1, len(panels) + 1)
    for axes, (title, image) in zip(frames, panels.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="Mean squared error", xlabel="step")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=96, help="pixels along each side")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="denoise.png")
    args = parser.parse_args()

    clean, noisy = map(torch.tensor, images(args.size))
    image = mw.zeros(mw.Template(tuple(clean.shape), onto=mw.Nodes((-1, -1))), shadow=1, wall="edge")
    mine, widen = (..., *image.indices()), partial(pad, pad=(1, 1, 1, 1))
    network = Denoiser(lambda x: mt.reflect(widen(x), image))
    steps = islice(training(network, noisy[:-1][mine], clean[mine], clean.numel(), mt.allreduce), args.steps)
    losses = list(tqdm(steps, total=args.steps, disable=image.nodes.rank != 0))
    image.local = network(noisy[-1:][mine]).detach()[0, 0]
    if (restored := image.gather()) is None:
        return 0

    serial = training(
        Denoiser(partial(widen, mode="replicate")), noisy[:-1], clean, clean.numel(), lambda x: x
    )
    expected = list(islice(serial, min(STEPS_COMPARED, args.steps)))
    agrees = np.allclose(losses[: len(expected)], expected, rtol=1e-9)
    draw({"Clean": clean, "Noisy, not trained on": noisy[-1, 0], "Restored": restored}, losses, args.output)
    print(f"The first {len(expected)} losses {'match' if agrees else 'DIFFER from'} the serial ones.")
    print(f"The noise fell from {NOISE} to {np.std(restored - clean.numpy()):.3f}. Wrote {args.output}.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
