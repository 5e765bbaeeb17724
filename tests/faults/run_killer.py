"""Kill a solver at a random step of its output, restart it, and check what it leaves. A program.

Alone, its arguments are a folder, the number of kills of each run, and optionally the formats. It
forks its victims, and prints its counts as JSON. Under mpiexec it is the victim itself, and its
arguments are a folder, a format, a call and a seed.
"""

import json
import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path

import slabio
from tests.faults import injection
from tests.faults.children import Child
from tests.faults.runs import KEPT, Run, runs
from tests.support import from_all

STOP = KEPT + 7


def solve_and_die(run, injector, at):
    """Each number of steps that is said to be safe goes to a file beside the run."""
    log = os.open(run.home.parent / "flushed", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with injector.armed(injection.kill, at):
        run.solve(KEPT, STOP, lambda steps: os.write(log, b"%d " % steps))


def check_and_restart(run):
    """The run must have all that was flushed, and then go on to its end."""
    log = run.home.parent / "flushed"
    flushed, steps = max(map(int, log.read_text().split()), default=KEPT), run.steps()
    assert flushed <= steps <= STOP, f"{run}: {flushed} steps were flushed, but there are {steps}"
    run.solve(steps, STOP + 1)
    assert (run.steps(), run.hidden()) == (STOP + 1, []), run
    log.unlink()
    run.reset()


def changing_steps(run, injector):
    """The steps of a whole run that change the disk. It leaves the run at its start."""
    for _ in range(2):
        with injector.armed():
            run.solve(KEPT, STOP)
        run.comm._team.from_root(run.reset)
    return [at for at, name in enumerate(injector.steps) if name in injection.CHANGING]


def kill_children(folder, kills, *kinds):
    injector, choose, counts = injection.Injector(), random.Random(8), Counter()
    for run in runs(folder, kinds):
        run.build()
        steps = changing_steps(run, injector)
        while counts[str(run)] < int(kills):
            ended = Child(solve_and_die, run, injector, choose.choice(steps)).wait()
            assert ended in (signal.SIGKILL, None)
            counts[str(run)] += ended is not None
            check_and_restart(run)
    print(json.dumps(counts))


def kill_a_rank(folder, kind, call, seed):
    world, choose = slabio.world(), random.Random(seed)
    injector, run = injection.Injector(), Run(kind, call, Path(folder), world)
    steps = from_all(changing_steps(run, injector)[:-3])
    victim = choose.choice([rank for rank in range(world.size) if steps[rank]])
    solve_and_die(run, injector, choose.choice(steps[victim]) if world.rank == victim else None)


if __name__ == "__main__":
    (kill_a_rank if slabio.world().size > 1 else kill_children)(*sys.argv[1:])
