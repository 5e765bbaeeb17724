"""A stencil solver that may be killed at any moment, and restarts on any number of ranks.

    mpiexec -n 4 python examples/checkpoints.py --steps 100000    # end it with Ctrl-C, or kill it
    mpiexec -n 3 python examples/checkpoints.py --steps 100000    # goes on from its checkpoint
    slabio plot out/plate.nc -v temperature -o out/plate.png

Heat spreads from two spots through a plate that is periodic in x and kept cold at both ends of y.
The output is float32, so a restart needs a checkpoint of its own, with every bit of the state.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import slabio

SHAPE, DIMS = (90, 120), ("y", "x")
DIFFUSION = 0.2
OUTPUTS_A_CHECKPOINT = 4


def own_block(cart):
    places = zip(SHAPE, cart.coords, cart.dims, strict=True)
    return tuple(slice(n * at // parts, n * (at + 1) // parts) for n, at, parts in places)


def first_state(layout):
    y, x = np.mgrid[layout.part]
    state = np.zeros(layout.local_shape)
    state[layout.interior] += (np.hypot(y - 30, x - 10) < 12) * 80
    state[layout.interior] += (np.hypot(y - 58, x - 85) < 18) * 50
    return state


def advance(state, cart):
    """One step in place. The ghost cells come from the four neighbours."""
    for axis in range(2):
        lines = np.moveaxis(state, axis, 0)
        for direction, edge, ghost in ((1, -2, 0), (-1, 1, -1)):
            source, target = cart.Shift(axis, direction)
            received = lines[ghost].copy()
            cart.Sendrecv(lines[edge].copy(), target, recvbuf=received, source=source)
            lines[ghost] = received
    around = state[:-2, 1:-1] + state[2:, 1:-1] + state[1:-1, :-2] + state[1:-1, 2:]
    state[1:-1, 1:-1] += DIFFUSION * (around - 4 * state[1:-1, 1:-1])


def solve(path, steps, every):
    world = MPI.COMM_WORLD
    cart = world.Create_cart(MPI.Compute_dims(world.size, 2), periods=(False, True))
    layout = slabio.Layout(SHAPE, own_block(cart), dims=DIMS, halo=1, periodic="x", comm=cart)
    checkpoint, saving = path.with_suffix(".checkpoint.nc"), None
    say = print if cart.rank == 0 else lambda *_, **__: None

    try:
        start = int(slabio.open(checkpoint, comm=cart).attrs["step"])
        state = layout.load(checkpoint, "state")
    except FileNotFoundError:  # Raised on every rank or on none.
        start, state = 0, first_state(layout)
    say(f"starting from step {start} on {cart.dims[0]} x {cart.dims[1]} ranks", flush=True)

    # The last run may have written output beyond its checkpoint, which `rewind` drops.
    options = {"dtype": "f4", "compression": "gzip", "background": True, "comm": cart}
    with slabio.Writer(path, "step", mode="a", rewind=start, **options) as out:
        for step in range(start + 1, steps + 1):
            advance(state, cart)
            if step % every == 0:
                peak = cart.allreduce(state[layout.interior].max(), MPI.MAX)
                temperature = layout.wrap(state, attrs={"units": "degC"})
                out.write({"temperature": temperature, "peak": peak}, at=step)
            if step % (every * OUTPUTS_A_CHECKPOINT) == 0 or step == steps:
                out.flush()  # The output must never end before the checkpoint.
                if saving is not None:
                    saving.wait()
                saving = slabio.save_async(
                    layout.wrap(state), checkpoint, "state", attrs={"step": step}, durable=True
                )
    if saving is not None:
        saving.wait()
    say(f"{out.steps} steps of output are in {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default="out/plate.nc")
    parser.add_argument("--steps", type=int, default=500, help="the step to stop at")
    parser.add_argument("--every", type=int, default=100, help="steps between outputs")
    arguments = parser.parse_args()
    if arguments.every < 1 or MPI.COMM_WORLD.size > min(SHAPE):
        parser.error(f"--every must be positive, and the ranks at most {min(SHAPE)}")
    arguments.path.parent.mkdir(parents=True, exist_ok=True)
    solve(arguments.path, arguments.steps, arguments.every)


if __name__ == "__main__":
    main()
