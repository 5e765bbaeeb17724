"""Format blocks of rows as text that reads back exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slabio.engine.storage.files import Buffer
from slabio.file_formats.csv import kernel
from slabio.geometry.index import Array

# By a float's size in bytes, the magnitudes that are written without an exponent.
_POSITIONAL = {8: np.array([1e-5, 1e16]), 4: np.array([1e-6, 1e13], np.float32)}


@dataclass(frozen=True)
class RowFormat:
    """The separator and number format of the rows to be written."""

    sep: str = ","
    decimal: str = "."
    decimals: int | None = None
    """Digits after the decimal mark; None for the fewest that give the same value back."""

    def usual_length(self, dtype: np.dtype[Any]) -> int:
        """Return a bound on a field's length, which only a huge float with `decimals` exceeds."""
        if dtype.kind == "f":
            return kernel.LONGEST_FIELD + (self.decimals or 0)
        return 2 + 3 * dtype.itemsize

    def format(self, block: Array) -> Buffer:
        """Return the rows of a 2-D block as ASCII, each with its line end."""
        block = np.require(block, _written_type(block.dtype), ["C_CONTIGUOUS", "ALIGNED"])
        if (done := kernel.format_rows(block, self.sep, self.decimal, self.decimals)) is not None:
            return done
        number = self._format_float if block.dtype.kind == "f" else str
        text = "".join(self.sep.join(map(number, row)) + "\n" for row in block)
        return text.replace("nan", "NaN").replace(".", self.decimal).encode()

    def _format_float(self, value: np.floating[Any]) -> str:
        if self.decimals is not None:
            return f"{float(value):.{self.decimals}f}"
        low, high = _POSITIONAL[value.itemsize]
        if value == 0 or low <= abs(value) < high:
            return np.format_float_positional(value, trim="0")
        return np.format_float_scientific(value, trim="-", exp_digits=1)


def _written_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "f":
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
