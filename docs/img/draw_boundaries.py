"""Draws the pictures of boundaries.md from what the library really does.

mpiexec -n 3 python docs/img/draw_boundaries.py
"""

from pathlib import Path

import numpy as np
from draw import COLOURS
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import middleware as mw

NODES = mw.Nodes()


def save(figure, name):
    if NODES.rank == 0:
        figure.savefig(Path(__file__).with_name(name))


def cell(panel, x, y, text, colour, is_ghost):
    panel.add_patch(
        Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="grey", alpha=0.35 if is_ghost else 1)
    )
    panel.text(x, y, text, ha="center", va="center")


def blank(size):
    figure = Figure(figsize=size, layout="constrained")
    panel = figure.subplots()
    panel.set_aspect(1)
    panel.axis("off")
    return figure, panel


def walls():
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    whole = mw.Template(4, "*")
    for row, wall in zip(figure.subplots(2, 2, sharex=True), (mw.Dirichlet(1), mw.Neumann(0.5)), strict=True):
        for panel, template, place in zip(row, (whole, whole.stagger(0)), (-0.5, 0), strict=True):
            u = mw.zeros(template, shadow=[(2, 0)], wall=wall)
            (i,) = u.indices(padded=True)
            x = i[2:] - place
            u.local = 1 - 0.5 * x + 0.15 * x**2
            u.reflect()
            panel.plot(i, u.padded, color="lightgrey", zorder=0)
            panel.scatter(i[2:], u.local, color=COLOURS[0], label="owned")
            panel.scatter(i[:2], u.padded[:2], color=COLOURS[1], label="ghosts")
            panel.axvline(place, color="black", label="wall")
            panel.set_title(f"{wall}, {'ordinary' if place else 'staggered'} axis", fontsize=10)
    panel.legend()
    save(figure, "walls.png")


def stagger():
    figure, panel = blank((6, 1.5))
    cells = mw.Template(7)
    points = cells.stagger(0)
    for i in range(7):
        cell(panel, i + 0.5, 0, i, COLOURS[cells.owner(i)], False)
    for i in range(8):
        panel.scatter(i, 0.85, s=330, color=COLOURS[points.owner(i)], edgecolor="grey")
        panel.text(i, 0.85, i, ha="center", va="center")
    panel.text(-0.5, 0, "cells", ha="right", va="center")
    panel.text(-0.5, 0.85, "points", ha="right", va="center")
    panel.set(xlim=(-1.5, 7.5), ylim=(-0.6, 1.3))
    save(figure, "stagger.png")


def fold():
    figure, panel = blank((6.5, 3.6))
    u = mw.zeros(mw.Template((4, 8), "*"), int, shadow=[(0, 2), 2])
    i, j = u.indices()
    u.local = 10 * i + j
    u.reflect(periodic=(False, True), seams=[mw.Seam(u.beyond(0, "hi"), u[:-3:-1, ::-1])])
    for (y, x), value in np.ndenumerate(u.padded):
        cell(panel, x, y, f"{value:02}", COLOURS[value % 10 // 4], y > 3 or not 2 <= x < 10)
    panel.plot([-0.5, 11.5], [3.5, 3.5], color="black", linewidth=3)
    panel.text(11.7, 3.5, "fold", va="center")
    panel.set(xlim=(-0.6, 12.6), ylim=(-0.6, 5.6))
    save(figure, "fold.png")


def outer_shadow():
    figure, panel = blank((8, 1.5))
    for y, outer in (1.4, True), (0, False):
        u = mw.Array.from_local(np.zeros(5 if outer or NODES.rank == 1 else 4), 1, outer_shadow=outer)
        for rank, held in enumerate(NODES.comm.allgather(u.indices(padded=True)[0])):
            for i in held:
                colour = COLOURS[u.owner(i)] if 0 <= i < 9 else "white"
                cell(panel, i + 2.5 * rank, y, i, colour, i // 3 != rank)
        panel.text(-1.8, y, f"outer_shadow={outer}", ha="right", va="center")
    panel.set(xlim=(-6.5, 14.6), ylim=(-0.6, 2))
    save(figure, "outer_shadow.png")


if __name__ == "__main__":
    walls()
    stagger()
    fold()
    outer_shadow()
