"""One timed call in processes of its own; see `harness.elsewhere`.

The work runs once off the clock, which loads libraries, and is checked. Then it is timed between
two barriers. ``before`` runs on rank 0 ahead of each call.
"""

import importlib
import json
import os
import sys

from benchmarks.harness import measure


def main(task, arguments):
    world = None
    if "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py.MPI import COMM_WORLD as world
    barrier = world.Barrier if world else lambda: None
    is_root = not world or world.rank == 0
    module, function = task.split(":")
    work, check, *before = getattr(importlib.import_module(module), function)(
        *json.loads(arguments)
    )

    def prepare():
        barrier()
        if before and is_root:
            before[0]()
        barrier()

    def timed():
        result = work()
        barrier()
        return result

    prepare()
    check(timed())
    prepare()
    timing, _ = measure(timed, barrier)
    peak = max(world.allgather(timing.peak or 0)) if world else timing.peak
    if is_root:
        print(json.dumps([timing.seconds, peak]))


if __name__ == "__main__":
    main(*sys.argv[1:])
