from collections.abc import Callable

# Each takes a list of chunks, buffers, the addresses of the codec's functions and its settings.
shuffle: Callable[..., list[int]]
deflate: Callable[..., list[int]]
inflate: Callable[..., list[int]]
gunzip: Callable[..., list[int]]
blosc: Callable[..., list[int]]
unblosc: Callable[..., list[int]]
zstd: Callable[..., list[int]]
unzstd: Callable[..., list[int]]
unlzf: Callable[..., list[int]]
unlz4_blocks: Callable[..., list[int]]
unbitshuffle_lz4: Callable[..., list[int]]
unbitshuffle_zstd: Callable[..., list[int]]

def round_bits(cells: object, itemsize: int, dropped: int, /) -> None: ...
