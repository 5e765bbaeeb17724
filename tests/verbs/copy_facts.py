"""All that h5py, netCDF4 and Zarr's documents can tell of a file, as comparable values."""

import json
import posixpath
from pathlib import Path

import h5py
import netCDF4
import numpy as np
from h5py import h5a, h5s, h5t


def plain(value, file):
    """Values as nested lists and bytes, with the path and cells that each reference leads to."""
    if isinstance(value, h5py.RegionReference) and value:
        return file[value].name, file[value][value].tobytes()
    if isinstance(value, h5py.Reference):
        return file[value].name if value else None
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.names:
        return [plain(value[field], file) for field in value.dtype.names]
    return [plain(v, file) for v in value.flat] if value.dtype.hasobject else value.tobytes()


def type_facts(stored):
    return stored.copy().encode(), stored.committed()


def attribute_facts(node):
    facts = []
    for name in node.attrs:
        attribute = h5a.open(node.id, name.encode())
        try:
            value = plain(node.attrs[name], node.file)
        except (OSError, TypeError, ValueError):
            stored = attribute.get_type()
            attribute.read(raw := np.empty(attribute.shape, f"V{stored.get_size()}"), stored)
            value = raw.tobytes()
        facts.append((name, type_facts(attribute.get_type()), attribute.shape, value))
    return facts


def dataset_facts(dataset):
    properties, stored = dataset.id.get_create_plist(), dataset.id.get_type()
    facts = {
        "type": type_facts(stored),
        "shape": (dataset.shape, dataset.maxshape if dataset.shape is not None else None),
        "storage": (
            properties.get_layout(),
            dataset.chunks,
            [properties.get_filter(n)[:3] for n in range(properties.get_nfilters())],
        ),
    }
    if stored.get_class() == h5t.TIME:
        dataset.id.read(h5s.ALL, h5s.ALL, raw := np.empty(dataset.shape, "V4"), stored)
        return facts | {"values": raw.tobytes()}
    if properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        facts["fill"] = plain(dataset.fillvalue, dataset.file)
    return facts | {"values": plain(dataset[()], dataset.file)}


def hdf5_facts(path, without=()):
    """A dict by path and aspect. Aspects such as "storage" can be left out."""
    facts, seen = {}, {}

    def visit(node, name):
        if (first := seen.setdefault(h5py.h5o.get_info(node.id).addr, name)) != name:
            facts[name, "same as"] = first
            return
        facts[name, "attributes"] = attribute_facts(node)
        if isinstance(node, h5py.Dataset):
            facts.update({(name, key): value for key, value in dataset_facts(node).items()})
        elif isinstance(node, h5py.Datatype):
            facts[name, "type"] = type_facts(node.id)
        else:
            facts[name, "members"] = list(node)
            for leaf in node:
                link, below = node.get(leaf, getlink=True), posixpath.join(name, leaf)
                if isinstance(link, h5py.HardLink):
                    visit(node[leaf], below)
                else:
                    facts[below, "link"] = link.path, getattr(link, "filename", None)

    with h5py.File(path) as file:
        visit(file["/"], "/")
        facts["/", "user block"] = Path(path).read_bytes()[: file.userblock_size]
    return {key: value for key, value in facts.items() if key[1] not in without}


def netcdf_facts(path, without=()):
    facts = {}

    def attributes(node):
        values = {name: node.getncattr(name) for name in node.ncattrs()}
        return [(name, repr(value), np.asarray(value).dtype) for name, value in values.items()]

    def visit(group):
        dims = [(name, len(dim), dim.isunlimited()) for name, dim in group.dimensions.items()]
        facts[group.path, "dimensions"], facts[group.path, "attributes"] = dims, attributes(group)
        facts[group.path, "members"] = [*group.variables, *group.groups, *group.enumtypes]
        for leaf, variable in group.variables.items():
            name = posixpath.join(group.path, leaf)
            facts[name, "type"] = str(variable.dtype), variable.dimensions
            facts[name, "attributes"] = attributes(variable)
            facts[name, "storage"] = variable.chunking(), variable.filters(), variable.endian()
            facts[name, "values"] = plain(np.asarray(variable[...]), None)
        for below in group.groups.values():
            visit(below)

    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        facts["/", "variant"] = file.data_model
        visit(file)
    return {key: value for key, value in facts.items() if key[1] not in without}


def zarr_documents(path):
    """The metadata of every array in a store, by key."""
    names = ("zarr.json", ".zarray", ".zattrs")
    found = {
        str(file.relative_to(path)): json.loads(file.read_text())
        for file in Path(path).rglob("*")
        if file.name in names and file.parent != Path(path)
    }
    return {key: document for key, document in found.items() if document}
