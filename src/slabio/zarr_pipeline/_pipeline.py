"""The subclass of zarr's pipeline. It imports the engine only when it has chunks to move."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from zarr import config
from zarr.abc.buffer import NDBuffer
from zarr.storage import StorePath

from slabio.file_formats.zarr.internals import BatchedCodecPipeline

T = TypeVar("T")


def _is_strict() -> bool:
    return bool(config.get("codec_pipeline.strict", False))


@dataclass(frozen=True)
class Pipeline(BatchedCodecPipeline):
    """Reads and writes the chunks of any zarr-python or xarray program. Not collective.

    What the engine cannot do goes through zarr's own pipeline, or raises `NotImplementedError`
    if ``codec_pipeline.strict`` is set.

    Examples
    --------
    >>> import zarr
    >>> with zarr.config.set({"codec_pipeline.path": "slabio.zarr_pipeline.Pipeline"}):
    ...     array = zarr.create_array("a.zarr", data=np.arange(6), chunks=(4,))
    ...     array[[5, 0, 0]]
    array([5, 0, 0])
    """

    _strict: bool = field(default_factory=_is_strict, repr=False)

    async def read(
        self, batch_info: Iterable[Any], out: NDBuffer, drop_axes: tuple[int, ...] = ()
    ) -> Any:
        batch = list(batch_info)
        if (transfer := self._transfer(batch, out, drop_axes, writes=False)) is None:
            return await super().read(batch, out, drop_axes)
        missing = transfer.read() if transfer.is_brief else await _beside_the_loop(transfer.read)
        return tuple(
            {"status": "missing" if key in missing else "present"} for key in transfer.keys
        )

    async def write(
        self, batch_info: Iterable[Any], value: NDBuffer, drop_axes: tuple[int, ...] = ()
    ) -> None:
        batch = list(batch_info)
        if (transfer := self._transfer(batch, value, drop_axes, writes=True)) is None:
            await super().write(batch, value, drop_axes)
        else:
            await _beside_the_loop(transfer.write)

    def _transfer(
        self, batch: list[Any], values: NDBuffer, drop_axes: tuple[int, ...], *, writes: bool
    ) -> Any:
        """Return the `PipelineCall` for a batch, or None if zarr's own pipeline must handle it."""
        # zarr's sharding codec comes here too, with parts of a shard that it holds in memory.
        if not batch or not isinstance(batch[0][0], StorePath):
            return None
        if writes and batch[0][0].store.read_only:
            return None  # zarr has its own error for this.
        from slabio.zarr_pipeline._transfer import PipelineCall, UnsupportedError

        try:
            return PipelineCall(
                tuple(self), batch, values.as_ndarray_like(), drop_axes, writes=writes
            )
        except UnsupportedError as error:
            if self._strict or _is_strict():
                raise NotImplementedError(
                    f"{batch[0][0]}: slabio's pipeline cannot handle {error}; without "
                    "codec_pipeline.strict, zarr's own would"
                ) from None
            return None


async def _beside_the_loop(work: Callable[[], T]) -> T:
    """Await `work` on a new thread: it may wait for a store that needs zarr's own threads."""
    future: Future[T] = Future()

    def serve() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=serve, name="slabio").start()
    return await asyncio.wrap_future(future)
