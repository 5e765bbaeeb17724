"""Particles whose number changes at every step, in a run that survives a kill.

    mpiexec -n 4 python examples/particles.py --steps 100000    # end it with Ctrl-C, or kill it
    mpiexec -n 3 python examples/particles.py --steps 100000    # goes on from its last step
    slabio info out/particles.nc

A fountain throws up drops, which are gone when they reach the ground. The file is CF's contiguous
ragged array: the drops of one step follow those of the step before, and ``particle_count`` has the
number in each. A step holds the whole state with every bit, so the output is its own checkpoint.

The drops stay in the order of their numbers across the ranks. So the file is the same however many
ranks wrote it.
"""

import argparse
from pathlib import Path

import numpy as np

import slabio

SECONDS, GRAVITY, DRAG = 0.05, 9.81, 0.02
MOST_NEW = 400
UNITS = {**dict.fromkeys("xyz", "m"), **dict.fromkeys("uvw", "m s-1"), "id": "1"}


def new_drops(step, world):
    """The drops that leave the nozzle in a step. The last rank has them, and the others none."""
    random = np.random.default_rng(step)
    count = random.integers(MOST_NEW // 2, MOST_NEW) if world.rank == world.size - 1 else 0
    velocity = random.normal([0, 0, 9], [1, 1, 2], (count, 3))
    return {
        **{name: np.zeros(count) for name in "xyz"},
        **dict(zip("uvw", velocity.T, strict=True)),
        "id": step * MOST_NEW + np.arange(count),
    }


def advance(drops, step, world):
    """Return this rank's drops a step later."""
    new = new_drops(step, world)
    drops = {name: np.append(drops.get(name, values[:0]), values) for name, values in new.items()}
    drops["w"] -= GRAVITY * SECONDS
    for place, speed in zip("xyz", "uvw", strict=True):
        drops[speed] *= 1 - DRAG
        drops[place] += drops[speed] * SECONDS
    return {name: values[drops["z"] > 0] for name, values in drops.items()}


def spread_evenly(drops):
    return {
        name: slabio.from_local(values, dims=["particle"], attrs={"units": UNITS[name]}).balance()
        for name, values in drops.items()
    }


def solve(path, steps):
    world = slabio.world()
    say = print if world.rank == 0 else lambda *_, **__: None
    with slabio.Writer(path, mode="a", ragged="particle") as out:
        names = UNITS if out.steps else ()
        drops = {name: slabio.load(path, name, select={"time": -1}).local for name in names}
        say(f"starting from step {out.steps} on {world.size} ranks", flush=True)
        for step in range(out.steps + 1, steps + 1):
            arrays = spread_evenly(advance(drops, step, world))
            out.write(arrays, at=(step * SECONDS, {"units": "seconds since 2030-01-01"}))
            drops = {name: array.local for name, array in arrays.items()}
    say(f"{out.steps} steps are in {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default="out/particles.nc")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop at")
    arguments = parser.parse_args()
    arguments.path.parent.mkdir(parents=True, exist_ok=True)
    solve(arguments.path, arguments.steps)


if __name__ == "__main__":
    main()
