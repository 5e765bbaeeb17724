from typing import Any, Literal

from slabio.geometry.index import Array

def read(
    plan: tuple[Any, ...],
    key: Any,
    stacked: bool,
    out: Array | None,
    descriptor: int,
    path: bytes,
    stamp: bytes,
    /,
) -> Array | Literal[False] | None: ...
