"""A solver that appends checkpoints, and restarts from the last on any number of ranks.

    mpiexec -n 2 python examples/checkpoints.py --steps 200
    mpiexec -n 3 python examples/checkpoints.py --steps 500    # goes on from step 200
    slabio plot out/checkpoints.nc -o out/checkpoints.png

Heat spreads from two spots through a plate whose edges are kept cold. A checkpoint is in the file
whole or not at all, so the job may be killed at any moment.
"""

import argparse
from pathlib import Path

import numpy as np

import slabio

ROWS, COLUMNS = 90, 120
DIFFUSION = 0.2


def first_state():
    y, x = np.mgrid[:ROWS, :COLUMNS]
    spots = (np.hypot(y - 30, x - 40) < 12) * 80.0 + (np.hypot(y - 58, x - 85) < 18) * 50.0
    return slabio.distribute(spots, "y", dims=("y", "x"), attrs={"units": "degC"})


def last_checkpoint(path):
    """The file does not know how many ranks wrote it, so each simply loads its share."""
    state = slabio.load(path, "temperature", split="y", select={"step": -1})
    return int(state.coords["step"].values), state


def write_checkpoint(path, step, state):
    labelled = slabio.from_local(
        state.local, "y", dims=state.dims, attrs=state.attrs, coords={"step": step}
    )
    slabio.save(labelled, path, "temperature", append="step", compression="gzip", durable=True)


def advance(slab, comm):
    """One step in place, with a row borrowed from each neighbour."""
    padded = np.pad(slab, 1)
    if comm.size > 1:
        from mpi4py import MPI

        below = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
        above = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
        comm.mpi.Sendrecv(padded[1], below, recvbuf=padded[-1], source=above)
        comm.mpi.Sendrecv(padded[-2], above, recvbuf=padded[0], source=below)
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    slab += DIFFUSION * (around - 4 * slab)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default="out/checkpoints.nc")
    parser.add_argument("--steps", type=int, default=500, help="the step to stop at")
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    arguments = parser.parse_args()
    path, comm = arguments.path, slabio.world()
    if arguments.every < 1 or comm.size > ROWS:
        parser.error(f"--every must be positive, and the ranks at most {ROWS}")
    say = print if comm.rank == 0 else lambda *_: None

    try:
        start, state = last_checkpoint(path)
        say(f"restarting from step {start} on {comm.size} ranks")
    except FileNotFoundError:  # Raised on every rank or on none.
        start, state = 0, first_state()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, start, state)
        say(f"starting on {comm.size} ranks")

    for step in range(start + 1, arguments.steps + 1):
        advance(state.local, comm)
        if step % arguments.every == 0 or step == arguments.steps:
            write_checkpoint(path, step, state)
            say(f"step {step} is in {path}")


if __name__ == "__main__":
    main()
