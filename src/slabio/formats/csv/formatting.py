"""Turn blocks of rows into text that reads back exactly."""

import io
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabio.engine.files import Buffer
from slabio.formats.csv import lazy_polars as runtime

# polars pays for each column; wider blocks are faster as one long column of cells.
_MAX_TABLE_WIDTH = 64
_LONGEST_CELL, _KERNEL_SLACK = 25, 64


@dataclass(frozen=True)
class RowFormat:
    """How rows are spelled."""

    sep: str = ","
    decimal: str = "."
    decimals: int | None = None
    """Digits after the decimal mark; None for the fewest that give the same value back."""

    def usual_length(self, dtype: np.dtype[Any]) -> int:
        """Return the characters of a cell, at most, unless a huge float is given `decimals`."""
        if dtype.kind == "f":
            return _LONGEST_CELL + (self.decimals or 0)
        return 2 + 3 * dtype.itemsize

    def render(self, block: NDArray[Any]) -> Buffer:
        """Return the rows of a 2-D block as ASCII, each with its line end."""
        block = np.require(block, _written_type(block.dtype), ["C_CONTIGUOUS", "ALIGNED"])
        if runtime.kernel and (self.decimals is None or block.dtype.kind != "f"):
            code = block.dtype.char if block.dtype.kind == "f" else block.dtype.kind
            out = np.empty(_LONGEST_CELL * block.size + _KERNEL_SLACK, np.uint8)
            size = runtime.kernel.render(
                block, code, block.shape[1], self.sep, self.decimal, _powers_of_ten(), out
            )
            out.resize(size, refcheck=False)
            return out
        pl = runtime.polars()
        if pl is None:
            text = self._render_slowly(block)
        elif block.shape[1] <= _MAX_TABLE_WIDTH:
            text = self._write(pl.DataFrame(block, orient="row"), "\n").getvalue()
        else:
            buffer = self._write(pl.DataFrame(block.reshape(-1)), self.sep)
            codes = np.frombuffer(buffer.getbuffer(), np.uint8)
            width = block.shape[1]
            codes[np.flatnonzero(codes == ord(self.sep))[width - 1 :: width]] = ord("\n")
            text = codes.tobytes()
        return text if self.decimal == "." else text.replace(b".", self.decimal.encode())

    def _write(self, table: Any, line_end: str) -> io.BytesIO:
        buffer = io.BytesIO()
        table.write_csv(
            buffer,
            include_header=False,
            separator=self.sep,
            line_terminator=line_end,
            float_precision=self.decimals,
            quote_style="never",
        )
        return buffer

    def _render_slowly(self, block: NDArray[Any]) -> bytes:
        rounded = self.decimals is not None and block.dtype.kind == "f"
        spell = f"{{:.{self.decimals}f}}".format if rounded else str
        lines = (self.sep.join(map(spell, row)) + "\n" for row in block)
        return "".join(lines).replace("nan", "NaN").encode()


def _written_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "f":
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


@cache
def _powers_of_ten() -> NDArray[np.uint64]:
    """Return the leading 128 bits, rounded up, of each power that a double can need."""
    powers = [10**p << 128 if p >= 0 else (1 << 1200) // 10**-p for p in range(-292, 325)]
    leading = [-(-power >> (power.bit_length() - 128)) for power in powers]
    return np.array([divmod(power, 2**64) for power in leading], np.uint64)
