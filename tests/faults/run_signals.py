"""Send one rank SIGTERM at each Python call of a solver's output in turn. A program, for any ranks.

The handler exits, flushes, closes and exits, or forks a child that exits. Arguments: a folder, one
call in how many to take, and optionally the formats. It prints its counts as JSON.
"""

import atexit
import faulthandler
import gc
import json
import os
import random
import signal
import sys
from collections import Counter

from slabio.saving.writers import close_all
from tests.faults.runs import KEPT, runs, stride_in
from tests.faults.sweep import connect, gathered, world

STOP = KEPT + 4
PROCESS = os.getpid()


def exits(out):
    sys.exit(0)


def flushes(out):
    out.flush()


def closes(out):
    out.close()
    sys.exit(0)


def forks(out):
    if not (child := os.fork()):
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0


def attempt(run, action=None, at=None):
    """Give the type of the error, the steps that were accepted, and the number of calls.

    Calls are counted from the end of the first write on. Before it, the ranks have not met.
    """
    faulthandler.dump_traceback_later(60, exit=True)
    calls, steps, error = 0, KEPT, None

    def count(frame, event, _):
        nonlocal calls
        # Python drops what a handler raises within a finalizer.
        calls += event == "call" and not frame.f_code.co_filename.endswith(("weakref.py", "set.py"))
        if calls == at:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGTERM)

    def wrote(out):
        nonlocal steps
        if steps == KEPT:
            signal.signal(signal.SIGTERM, lambda *_: action(out))
            sys.setprofile(count)
        steps = out.steps

    try:
        try:
            run.solve(KEPT, STOP, wrote=wrote)
        finally:
            sys.setprofile(None)
            # What the end of the process would do. An exit may have come just before `close` began.
            close_all()
    except (SystemExit, RuntimeError) as caught:
        error = type(caught).__name__
    if os.getpid() != PROCESS:
        atexit._run_exitfuncs()
        gc.collect()
        os._exit(0)
    return error, steps, calls


def judge(run, action, victim, outcomes):
    errors, steps, _ = zip(*outcomes, strict=True)
    assert not run.hidden() and max(steps) <= run.steps() <= STOP
    if action in (flushes, forks):
        assert not any(errors) and run.steps() == STOP
    else:
        others = errors[:victim] + errors[victim + 1 :]
        assert errors[victim] == "SystemExit" and len(set(others)) <= 1
        assert all(others) or run.steps() == STOP


def sweep(run, stride, choose, counts):
    for _ in range(2):  # Imports make calls too.
        lengths = [calls for *_, calls in gathered(attempt(run))]
        gathered(world.rank or run.reset())
    for victim in sorted({0, world.size - 1}):
        for action in (exits, flushes, closes, forks):
            for at in range(1 + choose.randrange(stride), lengths[victim], stride):
                outcomes = gathered(attempt(run, action, at if world.rank == victim else None))
                if world.rank == 0:
                    try:
                        if outcomes[victim][2] == at:
                            judge(run, action, victim, outcomes)
                            counts[action.__name__] += 1
                    except AssertionError as error:
                        error.add_note(
                            f"{run}: rank {victim} {action.__name__} at {at}: {outcomes}"
                        )
                        raise
                    run.reset()
                gathered(None)


def main(folder, stride, *kinds):
    os.makedirs(folder, exist_ok=True)
    connect(folder)
    counts, choose = Counter(), random.Random(8)
    for run in runs(folder, kinds, world):
        if run.call in ("foreground", "background"):
            gathered(world.rank or run.build())
            sweep(run, stride_in(run, stride), choose, counts)
    faulthandler.cancel_dump_traceback_later()
    if world.rank == 0:
        print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
