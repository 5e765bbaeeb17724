"""Kill writers, and check what they leave. A program, so that it forks a small process.

Arguments: a folder; "steps" and one step in how many to kill at, or "moments" and the number of
kills of each call; optionally the formats. It prints its counts as JSON.
"""

import glob
import itertools
import json
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import slabio
from slabio.engine.commit.recovery import HiddenFolder
from tests.faults import injection
from tests.faults.children import Child
from tests.faults.scenes import KINDS, SCENES, Scene, labelled

injector = injection.Injector()
choose = random.Random(8)
counts = defaultdict(Counter)


def library_view(scene):
    if not HiddenFolder(str(scene.path)).is_unfinished():
        view = scene.library_view()
        assert view in ("old", "new"), f"{scene}: {view}, with no journal to say so"
        return view
    child = Child(scene.library_view, seconds=20)  # A torn file may crash the library.
    return "error" if child.wait() else child.value


def check_names(scene):
    """Whatever a kill leaves is hidden, and a glob finds only what a save would have left."""
    assert scene.hidden() in ([], [f".{scene.path.name}.slabio"]), scene.hidden()
    for name in glob.glob("*", root_dir=scene.home):
        assert name.removesuffix(".dist") in (scene.path.name, "v.0.pfb", "v.1.pfb"), name


def check_remains(scene, tally, *, mended_by_save):
    check_names(scene)
    tally["kills"] += 1
    view = library_view(scene)
    tally[f"library: {'whole' if view in ('old', 'new') else view}"] += 1
    if not (mended_by_save and scene.call in ("create", "replace", "region")):
        version = scene.version()
        tally[version] += 1
        assert scene.library_view() in (version, "old" if scene.call == "add" else version)
        if version == "new" and scene.call in ("append", "add"):
            slabio.save(scene.new["v"], scene.path, "v", region=...)
            assert not scene.hidden()
            return
    scene.run()
    assert (scene.version(), scene.hidden()) == ("new", []), scene


def timed(scene):
    """Run the call once its imports are done; give its steps, and leave the old version."""
    for _ in range(2):
        with injector.armed():
            scene.run()
        scene.reset()
    return injector.steps


def at_steps(scene, stride):
    def victim(at):
        with injector.armed(injection.kill, at):
            scene.run()

    changing = [at for at, name in enumerate(timed(scene)) if name in injection.CHANGING]
    for at in changing[choose.randrange(stride) :: stride]:
        if Child(victim, at).wait() is not None:
            check_remains(scene, counts[str(scene)], mended_by_save=at % 3 == 0)
        scene.reset()


def killed_at_work(work, seconds):
    """Kill a child that calls ``work(n)`` for ever. Give the number of calls that returned.

    The kernel ends it, with no handler run, after a random amount of CPU time. By the clock, a
    busy machine would have most victims die before they began.
    """
    told, tell = os.pipe()
    lifetime = choose.uniform(1e-6, seconds)

    def victim():
        signal.setitimer(signal.ITIMER_PROF, lifetime)
        for number in itertools.count():
            work(number)
            os.write(tell, b".")

    child = Child(victim)
    os.close(tell)
    with open(told, "rb", buffering=0) as pipe:
        assert child.wait() == signal.SIGPROF
        return len(pipe.readall())


def span(scene):
    """How long to let a victim live: a little more than one call in a fresh child."""

    def measure():
        start = time.process_time()
        scene.run()
        return time.process_time() - start

    timed(scene)
    seconds = Child(measure).result()
    scene.reset()
    return 1.2 * seconds


def replacing(scene, kills):
    seconds = span(scene)
    for number in range(kills):
        returned = killed_at_work(lambda _: scene.run(), seconds)
        assert not returned or scene.version() == "new"
        check_remains(scene, counts[str(scene)], mended_by_save=number % 3 == 0)
        scene.reset()


def appending(scene, kills):
    """One file takes up to twenty kills in a row. Step ``n`` holds ``n`` in every cell."""
    seconds, tally, first = span(scene), counts[str(scene)], scene.old["v"]

    def append(step):
        data = labelled(np.full((1, *first.shape[1:]), float(step)), slabio.SELF)
        slabio.save(data, scene.path, "v", append="time")

    def history(length):
        steps = np.arange(len(first), length, dtype=float)[:, None, None]
        return {"v": np.concatenate([first, steps + np.zeros(first.shape[1:])])}

    for number in range(kills):
        if number % 20 == 0:
            scene.reset()
            length = len(first)
        length += killed_at_work(lambda n, start=length: append(start + n), seconds)
        scene.old, scene.new = history(length), history(length + 1)
        check_names(scene)
        view = library_view(scene)
        version = scene.version()
        tally.update(["kills", version, f"library: {'whole' if view in ('old', 'new') else view}"])
        length += version == "new"
        append(length)
        length += 1
        assert np.array_equal(scene.kind.read(scene.path), history(length)["v"])
        assert not scene.hidden()


def main(folder, when, number, *kinds):
    for kind, call in SCENES:
        if call in ("load", "convert") or kind not in (kinds or KINDS):
            continue
        if when == "steps" or call in ("replace", "append"):
            scene = Scene(kind, call, Path(folder, f"{kind}-{call}")).build()
            kill = at_steps if when == "steps" else appending if call == "append" else replacing
            kill(scene, int(number))
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
