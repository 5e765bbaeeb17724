"""The time of each output file, from the solver's table in ``RUN.out.log``."""

from __future__ import annotations

import math
import os
import re
from functools import partial

from slabio.errors import FormatError

LONGEST_LINE = 2**16
_HEADING = re.compile(rb"Sequence # +Time +\\Delta t +Dumpfile #")
# Sequence, time, time step and a letter, the file's number if one was written, and a letter.
_ROW = re.compile(
    rb" *\d+ +([-+.\deE]{1,32}) +\S+ . +(?:(\d{6,10}) +)?[^\d\s]? *\r?\n", flags=re.DOTALL
)


def read_times(path: str) -> dict[int, float]:
    """Return the times by file number. The table is written last, so it may be missing."""
    times: dict[int, float] = {}
    if not os.path.isfile(path):
        return times
    in_table, latest = False, -math.inf
    with open(path, "rb") as log:
        for count, line in enumerate(iter(partial(log.readline, LONGEST_LINE), b""), 1):
            if not in_table:
                in_table, latest = _HEADING.match(line) is not None, -math.inf
            elif not line.strip() or line.startswith((b"END", b"Overland")):
                in_table = False
            elif not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                break  # The log was cut off within this row.
            elif not line.startswith(b"---"):
                row = _ROW.fullmatch(line)
                time = _number(row[1]) if row else math.nan
                if row is None or not math.isfinite(time) or time < latest:
                    raise FormatError(
                        f"{path}, line {count}: {line!r:.80} is not the next row of the table of "
                        "times; without this log, the run opens with step numbers for times"
                    )
                latest = time
                if row[2]:
                    times[int(row[2])] = time
    return times


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
