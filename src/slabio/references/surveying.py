"""Inspecting the files of a join for an index: in rounds, and with the addresses of all chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from slabio.engine.source import MemorySource, Source, read
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.urls import Url, is_url
from slabio.file_formats.base import Catalog, Survey
from slabio.geometry.grid import even_edges
from slabio.loading.inputs import JoinInput
from slabio.loading.many import Files
from slabio.loading.request import Request
from slabio.parallel.comm import Steps
from slabio.references.contents import refusals
from slabio.references.pieces import located
from slabio.views.cf import MISSING, PACKING
from slabio.views.joined import same_value

_ROUNDS = 20
_REMOTE_SHARE = 256
"""The fewest URLs of a rank in one round. At the end of each, its connections run dry."""
_FEW_TEXTS = 1024
_WITHOUT_ADDRESSES = {
    "csv": "its numbers are text; convert it",
    "gzip": "a gzip stream cannot be read by range; decompress it, or convert it",
    "kerchunk": "it is an index already; index the files that it refers to",
    "zarr": "a Zarr store is its own index; to make one of several, convert them",
    "zip": "a zipped Zarr store is its own index; to make one of several, convert them",
}


@dataclass(eq=False)
class IndexedFiles(Files):
    skip: bool = field(default=False, kw_only=True)

    def scan(self, part: str) -> list[JoinInput]:
        return list(map(self._located, super().scan(part)))

    def _located(self, one: JoinInput) -> JoinInput:
        """Chunks are listed by the rank that has just read the file's other metadata."""
        variables = {
            name: _at_hand(source) if self._is_joined(one, source) else source
            for name, source in one.catalog.variables.items()
        }
        return replace(one, catalog=replace(one.catalog, variables=variables))

    def _is_joined(self, one: JoinInput, source: Source) -> bool:
        return self.request.stack is not None or not set(one.dims).isdisjoint(source.schema.dims)

    def in_rounds(self, steps: Steps, progress: Callable[[int, int], object]) -> Catalog | Survey:
        """Scan all files and join them. Collective."""
        count, results = len(self.paths), list[list[JoinInput]]()
        share = -(-count // (_ROUNDS * steps.size))
        size = steps.size * (max(share, _REMOTE_SHARE) if is_url(self.paths[0]) else share)
        for start in range(0, count, size):
            edges = even_edges(min(size, count - start), steps.size)
            mine = self.paths[start + edges[steps.rank] : start + edges[steps.rank + 1]]
            for found in steps.from_all(partial(self.scan_all, mine)):
                results += found
            steps.agree(partial(progress, len(results), count))
        return steps.agree(partial(self.finish, results))

    def finish(self, results: Sequence[list[JoinInput]]) -> Catalog | Survey:
        """Variables that a join would have to unpack or cast are refused, or left out."""
        inputs = [one for found in results for one in found]
        reasons = dict(self._differences(inputs))
        if warnings := tuple(refusals(reasons, self.skip)):
            inputs = [_without(one, reasons.keys(), warnings) for one in inputs]
        return super().finish([inputs])

    def _in_full(self, abridged: JoinInput) -> JoinInput:
        full = super()._in_full(abridged)
        return _without(full, set(full.data) - set(abridged.data), abridged.catalog.warnings)

    def _differences(self, inputs: Sequence[JoinInput]) -> Iterator[tuple[str, str]]:
        first = inputs[0]
        for name in first.data:
            source = first.catalog.variables[name]
            for one in inputs[1:] if self._is_joined(first, source) else ():
                if found := _difference(source, one.counterpart(name, first)):
                    what, here, there = found
                    yield name, f"its {what} is {there} in {one.label}, but {here} in {first.label}"
                    break


def _at_hand(source: Source) -> Source:
    """With what the index needs of it: the addresses of its chunks, or its text to copy."""
    if source.schema.dtype.hasobject and math.prod(source.schema.shape) <= _FEW_TEXTS:
        return MemorySource(source.schema, read(source))
    return located(source)


def _difference(first: Source, other: Source) -> tuple[str, object, object] | None:
    a, b = first.schema, other.schema
    if a.dtype != b.dtype:
        return "type", a.dtype, b.dtype
    for key in () if a.attrs is b.attrs else (*PACKING, *MISSING):
        if not same_value(a.attrs.get(key), b.attrs.get(key)):
            return key, a.attrs.get(key, "not set"), b.attrs.get(key, "not set")
    return None


def _without(one: JoinInput, names: Collection[str], warnings: tuple[str, ...]) -> JoinInput:
    variables = {name: s for name, s in one.catalog.variables.items() if name not in names}
    catalog = replace(one.catalog, variables=variables, warnings=one.catalog.warnings + warnings)
    return replace(one, catalog=catalog, data=[name for name in one.data if name not in names])


def check_sources(paths: Sequence[str], request: Request) -> list[str]:
    """Refuse what no index can refer to, before any work, and return warnings."""
    if opened := [path for path in paths if isinstance(path, OpenFileName)]:
        raise TypeError(f"{opened[0]} is an open file, and an index needs a path or a URL")
    if (kind := request.format_of(paths[0]).name) in _WITHOUT_ADDRESSES:
        raise ValueError(f"{paths[0]} cannot be indexed: {_WITHOUT_ADDRESSES[kind]}")
    queries: dict[str, str] = {}
    for url in map(Url.of, filter(is_url, paths)):
        if queries.setdefault(url, url.query) != url.query:
            raise ValueError(
                f"several URLs of {url} differ only in their queries, which may be secret and so "
                "are never written into an index"
            )
    return [
        f"the index names {url} without the query of its URL, which may be secret"
        for url, query in queries.items()
        if query
    ][:1]
