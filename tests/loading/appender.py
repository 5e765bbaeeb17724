"""Appends steps to a file until its standard input closes, as a running simulation would."""

import select
import sys

import numpy as np

import slabio

SHAPE = (24, 32)


def fields(first, stop):
    """The values of some steps, which differ in every cell."""
    cells = np.prod(SHAPE)
    return np.arange(first * cells, stop * cells, dtype="f8").reshape(-1, *SHAPE)


def step(number, shift=0):
    values = fields(number, number + 1)[0] + shift
    labels = {"dims": ("y", "x"), "coords": {"time": float(number)}, "comm": slabio.SELF}
    return {"u": slabio.from_local(values, **labels), "v": slabio.from_local(-values, **labels)}


def numbers(first):
    while not select.select([sys.stdin], [], [], 0)[0]:
        yield first
        first += 1


if __name__ == "__main__":
    path, how = sys.argv[1:]
    first = slabio.open(path)["u"].shape[0]
    if how == "save":
        for number in numbers(first):
            slabio.save(step(number), path, append="time")
    else:
        with slabio.Writer(path, "time", mode="a", flush_every=int(how)) as out:
            for number in numbers(first):
                out.write(step(number))
