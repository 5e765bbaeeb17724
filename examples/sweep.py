"""A parameter sweep that is interrupted, and resumes where it stopped.

    mpiexec -n 4 python examples/sweep.py --kill-after 5    # dies, as at a job's time limit
    mpiexec -n 3 python examples/sweep.py                   # computes only what is missing

Each rank stores its results in one shared cache as it gets them. The second run may have any
number of ranks, and a third computes nothing.
"""

import argparse
import itertools
import os
import signal

import numpy as np

import slabio


def settle(damping, frequency, seconds=20.0):
    """Stand in for a costly simulation: a driven pendulum, let go from rest."""
    step, angle, speed = 0.005, 0.0, 0.0
    angles = []
    for time in np.arange(0, seconds, step):
        speed += step * (0.5 * np.cos(frequency * time) - damping * speed - np.sin(angle))
        angle += step * speed
        angles.append(angle)
    return {"swing": float(np.ptp(angles)), "trace": np.array(angles[::40])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="sweep.h5")
    parser.add_argument("--kill-after", type=int, help="kill rank 0 after so many of its points")
    args = parser.parse_args()

    world = slabio.world()
    points = list(itertools.product(np.linspace(0.1, 0.6, 6), np.linspace(0.4, 1.4, 6)))
    with slabio.Cache(args.path, node="pendulum") as cache:
        computed = []

        @cache.memoize
        def simulate(damping, frequency):
            computed.append((damping, frequency))
            return settle(damping, frequency)

        for done, point in enumerate(points[world.rank :: world.size], 1):
            simulate(*point)
            if world.rank == 0 and done == args.kill_after:
                os.kill(os.getpid(), signal.SIGKILL)

        # These calls are collective. Row i of each array belongs to the same entry.
        swing, damping, frequency = (
            cache.load(name).gather()
            for name in ("outputs/swing", "inputs/damping", "inputs/frequency")
        )
        fresh = slabio.from_local(np.array([len(computed)])).gather().sum()

    if world.rank == 0:
        best = swing.argmax()
        print(f"computed {fresh} of {len(points)} points; the cache had the rest")
        print(
            f"widest swing: {swing[best]:.3f} rad "
            f"at damping {damping[best]:.1f} and frequency {frequency[best]:.1f}"
        )


if __name__ == "__main__":
    main()
