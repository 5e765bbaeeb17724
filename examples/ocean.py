"""A shallow sea with land, a staggered grid and two rates of output, which survives a kill.

    mpiexec -n 4 python examples/ocean.py --hours 100000    # end it with Ctrl-C, or kill it
    mpiexec -n 3 python examples/ocean.py --hours 100000    # goes on from its checkpoint
    slabio plot out/ocean.nc -v height -o out/ocean.png

The grid is cut into square blocks. Those that are all land belong to no rank, and the others are
dealt out in turn. The height of the surface lies in the middle of the cells. The currents lie on
their faces, so two neighbouring blocks both compute the face between them, and one saves it.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import slabio

NY, NX, EDGE = 48, 72, 12
METRES, SECONDS, GRAVITY = 20_000.0, 300.0, 9.81
"""The width of a cell, the length of a step, and the acceleration in those units."""
STEPS_AN_HOUR = int(3600 / SECONDS)
INNER, ALL = slice(1, -1), slice(None)
NEIGHBOURS = {
    (0, -EDGE): ((INNER, 1), (INNER, -1)),
    (0, EDGE): ((INNER, -2), (INNER, 0)),
    (-EDGE, 0): ((1, INNER), (-1, INNER)),
    (EDGE, 0): ((-2, INNER), (0, INNER)),
}
"""By the way to a neighbour: a block's cells that it needs, and its ghost cells that take them."""


def depth_at(y, x):
    """A bowl with an island. Land has the depth 0."""
    bowl = 1 - ((y - NY / 2) / (0.48 * NY)) ** 2 - ((x - 0.6 * NX) / (0.38 * NX)) ** 2
    return np.where((bowl > 0) & ((y - 20) ** 2 + (x - 50) ** 2 > 25), 20 + 80 * bowl, 0.0)


def cells_of(corner):
    """The rows and columns of a block with its ghost cells."""
    y, x = corner
    return np.mgrid[y - 1 : y + EDGE + 1, x - 1 : x + EDGE + 1]


class Sea:
    """This rank's blocks, and a layout each for the cells and for their two kinds of faces."""

    def __init__(self, comm):
        corners = [(y, x) for y in range(0, NY, EDGE) for x in range(0, NX, EDGE)]
        wet = [corner for corner in corners if depth_at(*cells_of(corner))[INNER, INNER].any()]
        self.comm, self.corners = comm, wet[comm.rank :: comm.size]
        self.homes = {corner: divmod(n, comm.size) for n, corner in enumerate(wet)}
        """For each block that has water, its number on its rank, and that rank."""
        self.cells = self.layout(("y", "x"), 0, 0, halo=1)
        self.faces = {
            "u": self.layout(("y", "x_face"), 0, 1),
            "v": self.layout(("y_face", "x"), 1, 0),
        }
        grid = np.reshape([cells_of(c) for c in self.corners], (-1, 2, EDGE + 2, EDGE + 2))
        y, x = grid[:, 0], grid[:, 1]
        self.depth, self.latitude = depth_at(y, x), 52 + 0.18 * y + 0.02 * x
        self.height = (self.depth > 0) / (1 + ((y - 30) ** 2 + (x - 35) ** 2) / 20)
        self.u, self.v = (
            np.zeros((len(grid), EDGE, EDGE + 1)),
            np.zeros((len(grid), EDGE + 1, EDGE)),
        )

    def layout(self, dims, dy, dx, halo=0):
        """The layout of cells, or of faces: one more along y or x, which the next block owns."""
        boxes = [(slice(y, y + EDGE + dy), slice(x, x + EDGE + dx)) for y, x in self.corners]
        has_next = [(y + EDGE * dy, x + EDGE * dx) in self.homes for y, x in self.corners]
        owned = [(slice(EDGE), slice(EDGE)) if shares else (ALL, ALL) for shares in has_next]
        return slabio.Layout(
            (NY + dy, NX + dx), boxes, dims=dims, halo=halo, gaps=True, owned=owned, comm=self.comm
        )

    def advance(self):
        """One step of the linear shallow-water equations, forward for the currents, then back."""
        height, depth, rate = self.height, self.depth, SECONDS / METRES
        self.fill_ghosts()
        across_u = np.minimum(depth[:, INNER, :-1], depth[:, INNER, 1:])
        across_v = np.minimum(depth[:, :-1, INNER], depth[:, 1:, INNER])
        self.u -= np.where(across_u > 0, GRAVITY * rate * np.diff(height[:, INNER], axis=2), 0)
        self.v -= np.where(across_v > 0, GRAVITY * rate * np.diff(height[..., INNER], axis=1), 0)
        outflow = np.diff(across_u * self.u, axis=2) + np.diff(across_v * self.v, axis=1)
        height[:, INNER, INNER] -= rate * outflow

    def fill_ghosts(self):
        sent = [[] for _ in range(self.comm.size)]
        for (y, x), block in zip(self.corners, self.height, strict=True):
            for (dy, dx), (edge, ghosts) in NEIGHBOURS.items():
                if (y + dy, x + dx) in self.homes:
                    number, rank = self.homes[y + dy, x + dx]
                    sent[rank].append(((number, *ghosts), block[edge]))
        for received in self.comm.alltoall(sent):
            for ghosts, values in received:
                self.height[ghosts] = values

    def currents(self):
        return {
            name: layout.wrap(getattr(self, name), attrs={"units": "m s-1"})
            for name, layout in self.faces.items()
        }

    def save(self, path, hour):
        state = {"height": self.cells.wrap(self.height), **self.currents()}
        slabio.save(state, path, attrs={"hour": hour}, durable=True)

    def load(self, path):
        """Read a checkpoint into the blocks, and return its hour."""
        for name, layout in {"height": self.cells, **self.faces}.items():
            layout.load(path, name, out=getattr(self, name))
        return int(slabio.open(path, comm=self.comm).attrs["hour"])


def solve(path, hours):
    sea, checkpoint = Sea(MPI.COMM_WORLD), path.with_suffix(".checkpoint.nc")
    say = print if sea.comm.rank == 0 else lambda *_, **__: None
    try:
        start = sea.load(checkpoint)
    except FileNotFoundError:  # Raised on every rank or on none.
        start = 0
    say(f"starting from hour {start} on {sea.comm.size} ranks", flush=True)

    coords = {"lat": sea.cells.wrap(sea.latitude, attrs={"units": "degrees_north"})}
    grid = {
        "depth": (("y", "x"), sea.depth, {"units": "m"}),
        "is_wet": (sea.depth > 0).astype("i1"),
    }
    # The last run may have written output beyond its checkpoint, which `rewind` drops.
    rewind = {"time": start, "day": start // 24}
    static = sea.cells.wrap(grid, coords=coords)
    with slabio.Writer(path, mode="a", rewind=rewind, static=static, compression="gzip") as out:
        for hour in range(start + 1, hours + 1):
            for _ in range(STEPS_AN_HOUR):
                sea.advance()
            height = sea.cells.wrap(sea.height.astype("f4"), attrs={"units": "m"}, coords=coords)
            out.write({"height": height}, at=(hour, {"units": "hours since 2030-01-01"}))
            if hour % 24 == 0:
                day = hour // 24, {"units": "days since 2030-01-01"}
                out.write(sea.currents(), at=day, along="day")
            if hour % 48 == 0 or hour == hours:
                out.flush()  # The output must never end before the checkpoint.
                sea.save(checkpoint, hour)
    say(f"{out.steps} hours of output are in {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default="out/ocean.nc")
    parser.add_argument("--hours", type=int, default=120, help="the hour to stop at")
    arguments = parser.parse_args()
    arguments.path.parent.mkdir(parents=True, exist_ok=True)
    solve(arguments.path, arguments.hours)


if __name__ == "__main__":
    main()
