"""A small run, laid out as ParFlow lays out its own."""

import json

import numpy as np

from tests.file_formats.pfb.support import GRID, renew, write

SHAPE = (2, 3, 4)
INACTIVE = -3.4028234663852886e38
HEADING = (
    "BEGIN Log Info (SolverRichards)\n\nTotal Timesteps: 4\n\n"
    "Sequence #       Time         \\Delta t         Dumpfile #   Recompute?\n"
    "----------   ------------   ------------ -     ----------   ----------\n"
)


def values(seed, shape=SHAPE):
    return np.random.default_rng(seed).random(shape)


def log_of(rows):
    """`rows` are (time, the number of the file or None)."""
    lines = (
        f"  {n:06d}     {time:8e}   {0.5:8e} p       {'' if file is None else f'{file:06d}':6}"
        "          y\n"
        for n, (time, file) in enumerate(rows)
    )
    return f"{HEADING}{''.join(lines)}\nOverland flow Results\n  000000  9.0  9.0\n\nEND Log Info\n"


def field(item, domain="subsurface", kind="pfb"):
    return {"type": kind, "place": "cell", "domain": domain, "data": [item]}


def metadata(first=0, last=2):
    def series(name):
        return field({"file-series": f"r.out.{name}.%05d.pfb", "time-range": [first, last]})

    return {
        "parflow": {"build": {"version": "v3.15.0"}},
        "domains": {
            "subsurface": {"cell-extent": list(SHAPE[::-1])} | {k: list(v) for k, v in GRID.items()}
        },
        "inputs": {
            "configuration": {"type": "pfidb", "data": {"Solver.Nonlinear.VariableDz": "False"}},
            "porosity": field({"file": "r.out.porosity.pfb"}),
        },
        "outputs": {"pressure": series("press"), "saturation": series("satur")},
    }


def make_run(folder, document=None, steps=(0, 1, 2)):
    """File n is written at the time 1.5 n, after a step that writes none."""
    write(folder / "r.out.porosity.pfb", values(99))
    for step in steps:
        write(folder / f"r.out.press.{step:05d}.pfb", values(step))
        write(folder / f"r.out.satur.{step:05d}.pfb", values(step + 50))
    numbers = range(steps[0], steps[-1] + 1)
    rows = [row for n in numbers for row in ((1.5 * n - 0.5, None), (1.5 * n, n))]
    renew(folder / "r.out.log", log_of(rows).encode())
    path = folder / "r.out.pfmetadata"
    renew(path, json.dumps(document or metadata(steps[0], steps[-1])).encode())
    return path
