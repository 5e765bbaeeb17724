"""The index of a whole catalog. The ranks share its variables, and rank 0 gathers the entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from slabio.engine.source import Source
from slabio.file_formats.base import Catalog
from slabio.file_formats.conventions import data_variables, with_listed_coordinates
from slabio.file_formats.kerchunk import notes
from slabio.file_formats.kerchunk.contents import Contents
from slabio.file_formats.zarr.attributes import to_json
from slabio.file_formats.zarr.nodes import Node, parents
from slabio.loading.request import Request, find_variable
from slabio.references.addresses import InexpressibleError
from slabio.references.arrays import Entry, entry_of
from slabio.schema import group_of
from slabio.views.labelled import relabelled

_NAMED_IN_AN_ERROR = 10


@dataclass(frozen=True, eq=False)
class Indexer:
    label: str
    groups: Mapping[str, Mapping[str, object]]
    variables: Mapping[str, Source]
    data: frozenset[str]

    @classmethod
    def of(cls, catalog: Catalog, request: Request) -> Indexer:
        variables = dict(catalog.variables)
        data = data_variables(catalog)
        if request.name is not None and request.name not in variables:
            variables[request.name] = find_variable(catalog, request.name, request.label)[1]
            del variables[data[0]]
            data = [request.name]
        return cls(request.label, catalog.groups, _as_in_zarr(variables), frozenset(data))

    def entries(self, rank: int, ranks: int) -> dict[str, Entry | str]:
        """For this rank's share of the variables, the entry or the reason why there is none."""
        found: dict[str, Entry | str] = {}
        for name in list(self.variables)[rank::ranks]:
            try:
                found[name] = entry_of(name, self.variables[name], name in self.data, self.label)
            except InexpressibleError as error:
                found[name] = str(error)
        return found

    def contents(self, entries: Mapping[str, Entry]) -> Contents:
        arrays = {name: entries[name].array for name in self.variables if name in entries}
        if not arrays:
            raise ValueError(f"{self.label} has no variable that references can express")
        names = [*self.groups, *(above for name in arrays for above in parents(name))]
        groups = {
            name: replace(Node.group(2), attrs=to_json(self.groups.get(name, {}), self.label))
            for name in dict.fromkeys(["", *names])
        }
        files = [file for entry in entries.values() for file in entry.files]
        schemas = {name: self.variables[name].schema for name in arrays}
        return Contents(groups, arrays, notes.taken(files, schemas, self.groups))


def _as_in_zarr(variables: Mapping[str, Source]) -> dict[str, Source]:
    """With coordinates named in attributes, and with one length for each name of a dimension."""
    lengths: dict[tuple[str, str], int] = {}
    result, schemas = {}, {name: source.schema for name, source in variables.items()}
    for name, source in variables.items():
        schema = with_listed_coordinates(name, schemas)
        dims = tuple(
            dim if lengths.setdefault((group_of(name), dim), n) == n else f"{dim}_{n}"
            for dim, n in zip(schema.dims, schema.shape, strict=True)
        )
        result[name] = relabelled(source, dims=dims, attrs=schema.attrs)
    return result


def refusals(reasons: Mapping[str, str], skip: bool) -> Sequence[str]:
    """Warnings about the variables that are left out, or an error unless that is asked for."""
    if skip or not reasons:
        return [f"{name!r} is left out of the index: {reason}" for name, reason in reasons.items()]
    lines = [f"{name!r}: {reason}" for name, reason in reasons.items()]
    if (more := len(lines) - _NAMED_IN_AN_ERROR) > 0:
        lines[_NAMED_IN_AN_ERROR:] = [f"and {more} more"]
    raise ValueError(
        f"references cannot express {'; '.join(lines)}. "
        'Pass unsupported="skip" to index the rest, or convert the files'
    )
