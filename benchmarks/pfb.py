"""PFB beside pftools."""

from functools import partial

import numpy as np
from parflow.tools import io as pftools

import slabio
from benchmarks.harness import equal_to, evict, field, race, remove
from benchmarks.limits import bare_read, bare_write

TOPOLOGIES = [(1, 1, 1), (4, 4, 1), (12, 12, 12)]


def write_pftools(path, values, topology):
    p, q, r = topology
    pftools.write_pfb(str(path), values, p=p, q=q, r=r, dist=True)


def rows(folder):
    values = field()
    source, target = folder / "source.pfb", folder / "target.pfb"
    common = {"nbytes": values.nbytes, "check": equal_to(values)}
    for topology in TOPOLOGIES:
        count = int(np.prod(topology))
        name = f"PFB, {count:,} subgrid{'s' * (count > 1)}"
        slabio.save(values, source, topology=topology)
        readers = (
            lambda: slabio.load(source).local,
            {"pftools": partial(pftools.read_pfb, str(source))},
        )
        yield race(f"{name}: read", *readers, limit=partial(bare_read, source), **common)
        if count == 16:
            yield race(f"{name}: read, cold", *readers, before=partial(evict, source), **common)
        yield race(
            f"{name}: write",
            partial(slabio.save, values, target, topology=topology),
            {"pftools": partial(write_pftools, target, values, topology)},
            check=lambda _: equal_to(values)(pftools.read_pfb(str(target))),
            before=partial(remove, target, f"{target}.dist"),
            nbytes=values.nbytes,
            limit=partial(bare_write, target, values),
        )
    yield point_series(folder)


def point_series(folder, files=1000):
    step = field((10, 100, 120))
    paths = [str(folder / f"run.out.press.{number:05d}.pfb") for number in range(files)]
    for number, path in enumerate(paths):
        slabio.save(step + number, path, topology=(4, 4, 1))
    z, y, x = 7, 60, 45
    keys = {axis: {"start": at, "stop": at + 1} for axis, at in zip("zyx", (z, y, x), strict=True)}
    return race(
        f"PFB: one point's series from {files:,} files",
        lambda: slabio.load(paths, stack="time", select={"z": z, "y": y, "x": x}).local,
        {
            "pftools": lambda: pftools.read_pfb_sequence(paths, keys=keys).ravel(),
            "pftools, whole files": lambda: np.array([pftools.read_pfb(p)[z, y, x] for p in paths]),
        },
        check=equal_to(step[z, y, x] + np.arange(files)),
    )
