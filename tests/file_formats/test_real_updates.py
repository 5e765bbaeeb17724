"""Updates of real netCDF and HDF5 files change what they are asked to, and nothing else.

Each copy is read before and after by its own library, and netCDF by ncdump too.
"""

import shutil

import h5py
import netCDF4
import numpy as np
import pytest

import slabio
from slabio.file_formats.hdf5.pipeline import plugins
from tests.file_formats.netcdf.support import ncdump

pytestmark = pytest.mark.sweep
SCALE_LISTS = ("DIMENSION_LIST", "REFERENCE_LIST")


def read_netcdf(path):
    found = {}
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        for group in (groups := [file]):
            groups += group.groups.values()
            found[group.path] = {"attrs": vars(group), "model": group.data_model}
            for name, variable in group.variables.items():
                found[f"{group.path}/{name}".lstrip("/")] = {
                    "values": np.array(variable[...]),
                    "type": str(variable.dtype),
                    "dims": variable.dimensions,
                    "grows": [dim.isunlimited() for dim in variable.get_dims()],
                    "attrs": vars(variable),
                }
    ncdump(path)
    return found


def is_ragged(value):
    return isinstance(value, np.ndarray) and value.dtype == object


def read_hdf5(path):
    found = {}

    def note(name, node):
        # NumPy cannot compare ragged arrays, but it can compare lists of their rows.
        attrs = {k: list(v) if is_ragged(v) else v for k, v in node.attrs.items()}
        found[name] = {"attrs": {k: v for k, v in attrs.items() if k not in SCALE_LISTS}}
        if isinstance(node, h5py.Dataset):
            found[name] |= {
                "values": node[...],
                "type": str(node.dtype),
                "scales": [[scale.name for scale in axis.values()] for axis in node.dims],
                "grows": [limit is None for limit in node.maxshape],
            }

    plugins()
    with h5py.File(path) as file:
        note("/", file)
        file.visititems(note)
    return found


def read(path):
    return read_netcdf(path) if path.suffix == ".nc" else read_hdf5(path)


def check(path, expected):
    np.testing.assert_equal(read(path), expected, err_msg=path.name)


@pytest.fixture
def copies(data, folder):
    suffixes = (".nc", ".h5", ".hdf5", ".mat")
    paths = [path for path in sorted(data.rglob("*")) if path.suffix in suffixes]
    assert len(paths) >= 27
    return [shutil.copyfile(path, folder / path.name) for path in paths]


def arrays_in(contents):
    return {name: entry for name, entry in contents.items() if "values" in entry}


def test_a_variable_is_added_and_then_grows(copies):
    step = slabio.distribute(np.float32([[1, 2, 3]]), dims=("added_step", "added_member"))
    for path in copies:
        before = read(path)
        # A classic file has one unlimited dimension at most.
        is_classic = before["/"].get("model", "NETCDF4") != "NETCDF4"
        count = 1 if is_classic and any(any(e["grows"]) for e in arrays_in(before).values()) else 3
        for _ in range(count):
            slabio.save(step, path, "added", mode="a", append="added_step" if count > 1 else None)
        after = read(path)
        added = after.pop("added")
        assert added["values"].tolist() == [[1, 2, 3]] * count, path.name
        assert added.get("dims", step.dims) == step.dims
        np.testing.assert_equal(after, before, err_msg=path.name)


def test_the_variables_along_an_unlimited_dimension_grow(copies):
    appends = 0
    for path in copies:
        expected = read(path)
        dims = {name: variable.dims for name, variable in slabio.open(path).items()}
        growing = {
            dim
            for name, entry in arrays_in(expected).items()
            for dim, grows in zip(dims[name], entry["grows"], strict=True)
            if grows and path.suffix == ".nc"
        }
        for dim in sorted(growing):
            steps = {}
            for name in (name for name in dims if dim in dims[name]):
                entry, axis = expected[name], dims[name].index(dim)
                old = entry["values"]
                new = np.full((*old.shape[:axis], 1, *old.shape[axis + 1 :]), 7).astype(old.dtype)
                if dims[name] == (dim,) and old.size:
                    new += old.max()
                steps[name] = slabio.distribute(new, dims=dims[name], attrs=entry["attrs"])
                entry["values"] = np.concatenate([old, new], axis)
            slabio.save(steps, path, append=dim)
            check(path, expected)
            appends += 1
        for name, entry in arrays_in(expected).items() if path.suffix != ".nc" else ():
            if entry["grows"][:1] == [True] and entry["values"].size:
                slabio.save(entry["values"][:1], path, name, append="dim_0")
                entry["values"] = np.concatenate([entry["values"], entry["values"][:1]])
        check(path, expected)
    assert appends >= 4


def test_a_region_of_every_variable_is_overwritten(copies):
    regions = 0
    for path in copies:
        expected = read(path)
        for name, entry in arrays_in(expected).items():
            values = entry["values"]
            if not values.size or values.dtype.kind not in "iufcS":
                continue
            region = tuple(slice(n // 2, n // 2 + 2) for n in values.shape)
            values[region] = np.array(7).astype(values.dtype)
            # With the variable's packing attributes, the values are stored as they are.
            attrs = entry["attrs"] if path.suffix == ".nc" else {}
            slabio.save(slabio.distribute(values[region], attrs=attrs), path, name, region=region)
            regions += 1
        check(path, expected)
    assert regions >= 150
