"""Make one rank fail at each step of each call in turn. A program, for any number of ranks.

Arguments: a folder, a fault, one step in how many to take, and optionally the formats.
It prints its counts as JSON.
"""

import faulthandler
import json
import os
import random
import signal
import sys
import threading
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import slabio
from tests.faults.injection import FAULTS, Injector
from tests.faults.scenes import SCENES, Scene
from tests.support import on_root

world = slabio.world()
pipes = []


def connect(folder):
    """The ranks compare notes through pipes, so that one left inside of MPI shows."""
    if world.size == 1:
        return
    import slabio.parallel.mpi

    slabio.parallel.mpi._SPIN_SECONDS = 0  # There may be more ranks than cores.
    others = range(1, world.size) if world.rank == 0 else [world.rank]
    names = [(f"{folder}/up-{rank}", f"{folder}/down-{rank}") for rank in others]
    on_root(lambda: [os.mkfifo(name) for pair in names for name in pair])
    for pair in names:
        up, down = (Connection(os.open(name, os.O_RDWR)) for name in pair)
        pipes.append((up, down) if world.rank == 0 else (down, up))


def gathered(value):
    if world.rank:
        pipes[0][1].send(value)
        return pipes[0][0].recv()
    values = [value, *(incoming.recv() for incoming, _ in pipes)]
    for _, outgoing in pipes:
        outgoing.send(values)
    return values


def resources():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


def attempt(scene, injector, fault=None, at=None):
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        with injector.armed(fault, at):
            scene.run()
    except (Exception, KeyboardInterrupt) as error:
        return type(error).__name__, str(error)
    return None


def judge(scene, outcomes, victim, fault, pristine):
    """On rank 0: name the outcome, and put the old version back."""
    others = outcomes[:victim] + outcomes[victim + 1 :]
    assert len(set(others)) <= 1, outcomes
    if others and others[0] != outcomes[victim]:
        # An interrupt in the last instants of a call counts as one just after it.
        assert (fault, others[0]) == ("interrupt", None), outcomes
    elif others and others[0]:
        assert f"(on rank {victim})" in others[0][1], outcomes
    assert not scene.hidden(), f"{scene.hidden()} stays"
    if outcomes[victim] is None:
        assert fault != "interrupt", "the interrupt was lost"
    else:
        kind, message = outcomes[victim]
        # A glob finds nothing in a folder that it cannot list.
        assert kind == "KeyboardInterrupt" or "injected" in message or "matches" in message, message
        if scene.files() == pristine:
            return "raised, old bytes"
    assert scene.version() == ("old" if scene.call == "load" else "new"), outcomes
    scene.reset()
    if outcomes[victim] is None:
        return "went on, right result"
    assert fault == "interrupt", f"the new version is there despite {outcomes}"
    return "raised, new version"


def sweep(scene, injector, fault, stride, choose, counts):
    pristine = scene.pristine_files() if world.rank == 0 else None

    def clean_run():
        assert (outcomes := gathered(attempt(scene, injector))) == [None] * world.size, outcomes
        if world.rank == 0:
            assert scene.version() == ("old" if scene.call == "load" else "new")
            scene.reset()
        return gathered(len(injector.steps))

    clean_run()  # Imports take steps too.
    lengths, before = clean_run(), resources()
    for victim in sorted({0, world.size // 2, world.size - 1}):
        for at in range(choose.randrange(stride), lengths[victim], stride):
            mine = attempt(scene, injector, FAULTS[fault], at if world.rank == victim else None)
            outcomes, hits, held = zip(
                *gathered((mine, injector.hit, resources() == before)), strict=True
            )
            if world.rank == 0:
                try:
                    # Python loses a descriptor if it is interrupted as the opening returns.
                    assert all(held) or fault == "interrupt", "a descriptor or a thread is left"
                    if hits[victim]:
                        counts[judge(scene, outcomes, victim, fault, pristine)] += 1
                    else:
                        scene.reset()
                except AssertionError as error:
                    counts["wrong"] += 1
                    print(f"{scene}, rank {victim}, {hits[victim]}: {error}", file=sys.stderr)
                    scene.reset()
            before = resources()
            gathered(None)
    clean_run()


def main(folder, fault, stride, *kinds):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.makedirs(folder, exist_ok=True)
    connect(folder)
    injector, counts, choose = Injector(), Counter(), random.Random(8)
    for kind, call in SCENES:
        if not kinds or kind in kinds:
            scene = Scene(kind, call, Path(folder, f"{kind}-{call}"), world)
            if world.rank == 0:
                scene.build()
            gathered(None)
            sweep(scene, injector, fault, int(stride), choose, counts)
    faulthandler.cancel_dump_traceback_later()
    if world.rank == 0:
        print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
