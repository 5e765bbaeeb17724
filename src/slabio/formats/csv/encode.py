"""Turn blocks of rows into text that reads back exactly."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabio.formats.csv import runtime

# polars pays for each column; wider blocks are faster as one long column of cells.
_MAX_TABLE_WIDTH = 64


@dataclass(frozen=True)
class RowFormat:
    """How rows are spelled."""

    sep: str = ","
    decimal: str = "."
    decimals: int | None = None
    """Digits after the decimal mark; None for the fewest that give the same value back."""

    def render(self, block: NDArray[Any]) -> bytes:
        """Return the rows of a 2-D block as ASCII, each with its line end."""
        if not block.size:
            return b""
        block = block.astype(_written_type(block.dtype), copy=False)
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
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return (
        np.dtype(np.float32)
        if dtype.kind == "f" and dtype.itemsize < 4
        else dtype.newbyteorder("=")
    )
