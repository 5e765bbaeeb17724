from collections.abc import Callable

# Each takes a list of chunks, buffers, the addresses of the codec's functions and its settings.
shuffle: Callable[..., list[int]]
deflate: Callable[..., list[int]]
inflate: Callable[..., list[int]]
blosc: Callable[..., list[int]]
unblosc: Callable[..., list[int]]
zstd: Callable[..., list[int]]
unzstd: Callable[..., list[int]]

def round_bits(cells: object, itemsize: int, dropped: int, /) -> None: ...
