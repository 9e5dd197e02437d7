"""Draws the tutorial's pictures from what the library really does.

mpiexec -n 4 python docs/img/draw.py
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import middleware as mw

COLOURS = ["#6baed6", "#fd8d3c", "#74c476", "#9e9ac8"]
UNTOUCHED = -1
SHAPE = 4, 6


def draw_cells(panel, values, owners, title, shadow=0):
    rows, columns = values.shape
    for (i, j), value in np.ndenumerate(values):
        owned = shadow <= i < rows - shadow and shadow <= j < columns - shadow
        colour = "white" if value == UNTOUCHED else COLOURS[owners[divmod(value, 10)]]
        panel.add_patch(
            Rectangle((j, i), 1, 1, facecolor=colour, edgecolor="grey", alpha=1 if owned else 0.45)
        )
        if value != UNTOUCHED:
            panel.text(j + 0.5, i + 0.5, f"{value:02}", ha="center", va="center")
    owned_box = (shadow, shadow), columns - 2 * shadow, rows - 2 * shadow
    panel.add_patch(Rectangle(*owned_box, fill=False, linewidth=2))
    panel.set(xlim=(-0.1, columns + 0.1), ylim=(rows + 0.1, -0.1), aspect=1)
    panel.set_title(title, fontsize=10)
    panel.axis("off")


def main():
    u = mw.zeros(mw.Template(SHAPE, onto=mw.Nodes((2, 2))), int, shadow=1)
    i, j = u.indices()
    owners = {index: u.owner(index) for index in np.ndindex(SHAPE)}
    states = {}
    for call in "u.reflect()", "u.reflect(periodic=True)", 'u.reflect(wall="edge")':
        u.padded, u.local = UNTOUCHED, 10 * i + j
        u.reflect(periodic="periodic" in call, wall="edge" if "wall" in call else None)
        states[call] = u.padded.copy()
    u.padded, u.local = UNTOUCHED, 10 * i + j
    blocks, whole = u.nodes.comm.gather(u.padded), u.gather()
    if whole is None:
        return

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplot_mosaic("w01;w23", width_ratios=[1.6, 1, 1])
    draw_cells(panels["w"], whole, owners, "the global array")
    for rank, block in enumerate(blocks):
        draw_cells(panels[str(rank)], block, owners, f"u.padded on rank {rank}", shadow=1)
    figure.savefig(Path(__file__).with_name("blocks.png"))

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    for panel, (call, state) in zip(figure.subplots(1, 3), states.items(), strict=True):
        draw_cells(panel, state, owners, call, shadow=1)
    figure.savefig(Path(__file__).with_name("shadows.png"))


if __name__ == "__main__":
    main()
