"""Inspecting the files of a join for an index: in rounds, and with the addresses of all chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from slabio.engine.source import MemorySource, Source, read
from slabio.engine.storage.fileobj import OpenFileName
from slabio.engine.storage.urls import StoreUrl, Url, is_url
from slabio.file_formats.base import Catalog
from slabio.join.inputs import JoinInput, without
from slabio.join.variables import other_packing
from slabio.loading.catalogs import finish_together, open_catalog, scan_together, warn
from slabio.loading.many import Files
from slabio.loading.request import Request
from slabio.parallel.comm import Team
from slabio.references.addresses import located
from slabio.references.entries import refusals
from slabio.structs import dataclass, replace

_ROUNDS = 20
_REMOTE_SHARE = 256
"""The fewest URLs of a rank in one round. At the end of each, its connections run dry."""
_FEW_TEXTS = 1024
_WITHOUT_ADDRESSES = {
    "csv": "its numbers are text; convert it",
    "gzip": "a gzip stream cannot be read by range; decompress it, or convert it",
    "zarr": "a Zarr store is its own index; to make one of several, convert them",
    "zip": "a zipped Zarr store is its own index; to make one of several, convert them",
}


def catalog_to_index(
    team: Team, request: Request, skip: bool, progress: Callable[[int, int], object]
) -> Catalog:
    """Return the catalog of the source. `progress` gets the files done and in all. Collective."""
    found = team.from_root(request.paths)
    paths = [found] if isinstance(found, str) else found
    team.agree(partial(warn, team.from_root(partial(_check_sources, paths, request))))
    team.agree(partial(progress, 0, len(paths)))
    if not request.joins:
        catalog = open_catalog(team, request)
        team.agree(partial(progress, 1, 1))
        return catalog
    files = _IndexedFiles(request, paths, skip=skip)
    share = max(-(-len(paths) // (_ROUNDS * team.size)), _REMOTE_SHARE * is_url(paths[0]))
    results = []
    for start in range(0, len(paths), share * team.size):
        results += scan_together(team, files, paths[start : start + share * team.size])
        team.agree(partial(progress, len(results), len(paths)))
    catalog = finish_together(team, team.agree(partial(files.finish, results)))
    team.agree(partial(warn, catalog.warnings))
    return catalog


@dataclass(eq=False)
class _IndexedFiles(Files):
    skip: bool = False

    def scan(self, part: str) -> list[JoinInput]:
        return list(map(self._located, super().scan(part)))

    def _located(self, one: JoinInput) -> JoinInput:
        """Chunks are listed by the rank that has just read the file's other metadata."""
        variables = {
            name: _at_hand(source) if one.is_joined(name, self.request.stack) else source
            for name, source in one.catalog.variables.items()
        }
        return replace(one, catalog=replace(one.catalog, variables=variables))

    def inputs(self, results: Sequence[list[JoinInput]]) -> list[JoinInput]:
        """Variables that a join would have to unpack or cast are refused, or left out."""
        inputs, reasons = super().inputs(results), {}
        holders: dict[str, JoinInput] = {}
        for one in inputs:
            for name in (name for name in one.data if one.is_joined(name, self.request.stack)):
                first = holders.setdefault(name, one)
                found = _difference(first.catalog.variables[name], one.catalog.variables[name])
                if found and name not in reasons:
                    what, a, b = found
                    reasons[name] = f"its {what} is {b} in {one.label}, but {a} in {first.label}"
        self.warnings = refusals(reasons, self.skip)
        return without(inputs, reasons) if reasons else inputs


def _at_hand(source: Source) -> Source:
    """Return the source with its chunks looked up, or with its text read to be copied."""
    if source.schema.dtype.hasobject and math.prod(source.schema.shape) <= _FEW_TEXTS:
        return MemorySource(source.schema, read(source))
    return located(source)


def _difference(first: Source, other: Source) -> tuple[str, object, object] | None:
    a, b = first.schema, other.schema
    if a.dtype != b.dtype:
        return "type", a.dtype, b.dtype
    key = other_packing(a.attrs, b.attrs)
    return (key, a.attrs.get(key, "not set"), b.attrs.get(key, "not set")) if key else None


def _check_sources(paths: Sequence[str], request: Request) -> list[str]:
    """Refuse what no index can refer to, before any work, and return warnings."""
    if opened := [path for path in paths if isinstance(path, OpenFileName | StoreUrl)]:
        raise TypeError(f"{opened[0]} is an open file or store, and an index needs a path or a URL")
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
