"""Make one rank fail at each step of a solver's output in turn. A program, for any ranks.

Arguments: a folder, a fault, one step in how many to take, and optionally the formats.
It prints its counts as JSON.
"""

import faulthandler
import json
import os
import random
import signal
import sys
from collections import Counter

from slabio.saving import background
from tests.faults.injection import FAULTS, Injector
from tests.faults.runs import KEPT, runs, stride_in
from tests.faults.sweep import connect, gathered, world

STOP = KEPT + 4


def attempt(run, injector, fault=None, at=None):
    """The error, if any, and the number of steps that this rank was told are safe."""
    faulthandler.dump_traceback_later(60, exit=True)
    flushed = [KEPT]
    try:
        with injector.armed(fault, at):
            try:
                run.solve(KEPT, STOP, flushed.append)
            finally:
                background.SAVES.shorten(0)
    except (Exception, KeyboardInterrupt) as error:
        return repr(error), flushed[-1]
    return None, flushed[-1]


def judge(run, outcomes, victim, fault):
    errors, flushed = zip(*outcomes, strict=True)
    assert not run.hidden(), f"{run.hidden()} stays"
    assert max(flushed) <= run.steps() <= STOP, f"a flushed step is lost: {outcomes}"
    if errors[victim] is None:
        assert fault != "interrupt" and not any(errors), outcomes
        return "went on"
    assert "injected" in errors[victim] or "KeyboardInterrupt" in errors[victim], outcomes
    # An interrupt in the last instants counts as one just after the end.
    assert all(errors) or (fault == "interrupt" and run.steps() == STOP), outcomes
    return "raised"


def sweep(run, injector, fault, stride, choose, counts):
    def clean_run():
        assert (outcomes := gathered(attempt(run, injector))) == [(None, STOP)] * world.size, (
            outcomes
        )
        if world.rank == 0:
            assert run.steps() == STOP
            run.reset()
        return gathered(len(injector.steps))

    clean_run()  # Imports take steps too.
    lengths = clean_run()
    for victim in sorted({0, world.size - 1}):
        for at in range(choose.randrange(stride), lengths[victim], stride):
            mine = attempt(run, injector, FAULTS[fault], at if world.rank == victim else None)
            outcomes, hits = zip(*gathered((mine, injector.hit)), strict=True)
            if world.rank == 0:
                try:
                    counts[judge(run, outcomes, victim, fault) if hits[victim] else "missed"] += 1
                except AssertionError as error:
                    counts["wrong"] += 1
                    print(f"{run}, rank {victim}, {hits[victim]}: {error}", file=sys.stderr)
                run.reset()
            gathered(None)
    clean_run()


def main(folder, fault, stride, *kinds):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.makedirs(folder, exist_ok=True)
    connect(folder)
    injector, counts, choose = Injector(), Counter(), random.Random(8)
    for run in runs(folder, kinds, world):
        # Waiting for a save is not collective, so an interrupt there is one in the caller's code.
        if (run.call, fault) == ("save_async", "interrupt") and world.size > 1:
            continue
        if world.rank == 0:
            run.build()
        gathered(None)
        sweep(run, injector, fault, stride_in(run, stride), choose, counts)
    faulthandler.cancel_dump_traceback_later()
    if world.rank == 0:
        print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
