"""Kill a job that keeps a store up to date, run it again, and compare with one that was spared.

A program, so that it forks a small process. Its arguments are the folder of an archive, the store
that is killed, the store that is spared, and the number of trials. It prints its counts as JSON.
"""

import json
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import slabio
from tests.faults import injection
from tests.faults.children import Child, in_child

choose = random.Random(8)


def update(archive, target, years):
    """Each run commits several times. The first makes the store, and the second extends it."""
    start = time.process_time()
    options = {"concat": "time", "append": "time", "duplicates": "first", "memory": "256KiB"}
    slabio.convert(f"{archive}/*_200[{years}].nc", target, **options)
    return time.process_time() - start


def contents(target):
    with slabio.open(target, decode=False) as dataset:
        return {n: (v.dims, v.chunks, repr(v.attrs), v[...].tobytes()) for n, v in dataset.items()}


def steps_in(target):
    try:
        return len(slabio.open(target)["time"])
    except (FileNotFoundError, KeyError):  # On S3 a first commit shows its arrays one by one.
        return 0


def main(archive, killed, spared, trials):
    injector, counts = injection.Injector(), Counter()
    update(archive, str(Path(archive).parent / f"warm{Path(killed).suffix}"), "0")

    def counted(years):
        with injector.armed():
            seconds = update(archive, spared, years)
        return seconds, [at for at, name in enumerate(injector.steps) if name in injection.CHANGING]

    def victim(target, years, seconds, at):
        if at is None:
            signal.setitimer(signal.ITIMER_PROF, seconds)
        with injector.armed(injection.kill, at):
            update(archive, target, years)

    runs = {years: in_child(counted, years) for years in ("0", "01")}
    expected = in_child(contents, spared)
    for trial in range(int(trials)):
        target = killed.format(trial)
        for years, (seconds, steps) in runs.items():
            # First kills are spread evenly over the run. The run that resumes is killed too.
            for share in (trial / int(trials), choose.random()):
                at = steps[int(share * len(steps))] if trial % 2 and "://" not in target else None
                if Child(victim, target, years, choose.uniform(0.01, seconds), at).wait():
                    counts["kills"] += 1
                    counts["in the midst"] += trial % 2 and in_child(steps_in, target) % 12 > 0
            in_child(update, archive, target, years)
        assert in_child(contents, target) == expected, target
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
