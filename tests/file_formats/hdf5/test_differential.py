"""slabio against h5py and netCDF4, on whatever those can be asked to create.

slabio must read what the library reads. After a region, an append or a new variable, the library
must read the expected values in every variable.
"""

import tempfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st

import slabio
from tests.file_formats.hdf5.drawn import boxes, create_dataset, file_options, values_of
from tests.strategies import selections
from tests.support import SOAK, assert_same, orthogonal

# Shrinking a failure takes minutes, since every example writes files.
examples = (
    settings(max_examples=3000) if SOAK else settings(max_examples=12, phases=[Phase.generate])
)


def by_h5py(path):
    with h5py.File(path) as file:
        return {name: dataset[...] for name, dataset in file.items()}


def by_netcdf4(path):
    """Row by row: netCDF misplaces the cells of a larger read that passes a variable's end."""
    found = {}
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        for name, variable in file.variables.items():
            values = np.empty(variable.shape, object if variable.dtype is str else variable.dtype)
            for row in np.ndindex(values.shape[:-1]):
                values[row] = variable[(*row, slice(None))]
            found[name] = values
    return found


def check_reads(draw, path, expected):
    dataset = slabio.open(path, decode=False)
    for name, values in expected.items():
        select = draw(selections(values.shape))
        part = np.asarray(orthogonal(values, select), values.dtype)
        assert_same(dataset[name].load(select=select).local, part)
        assert_same(dataset[name].load().local, values)


def check_file(library, path, expected):
    found = library(path)
    assert set(found) == set(expected)
    for name, values in expected.items():
        assert_same(found[name].astype(found[name].dtype.newbyteorder("=")), values)


def overwrite_region(draw, path, expected):
    name = draw(st.sampled_from(sorted(expected)))
    values = expected[name]
    steps = draw(st.lists(st.integers(1, 3), min_size=values.ndim, max_size=values.ndim))
    box = draw(boxes(values.shape))
    region = tuple(slice(s.start, s.stop, step) for s, step in zip(box, steps, strict=True))
    values[region] = new = values_of(values[region].shape, values.dtype, draw(st.integers(4, 7)))
    slabio.save(new, path, name, region=region)


def extended(values, axis, count):
    """The new steps, and all values with them."""
    steps = values_of((*values.shape[:axis], count, *values.shape[axis + 1 :]), values.dtype, 9)
    return steps, np.concatenate([values, steps], axis)


@examples
@given(st.data())
def test_hdf5(data):
    draw = data.draw
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "a.h5"), "w", **draw(file_options())) as file:
            create_dataset(draw, file, "v")
            file["other"] = np.arange(5)
            limits = file["v"].maxshape
        try:
            expected = by_h5py(path)
        except OSError:
            reject()  # HDF5 cannot read some chains of filters that it writes.
        check_reads(draw, path, expected)
        for verb in draw(st.permutations(["region", "append", "add"])):
            if verb == "region":
                overwrite_region(draw, path, expected)
            elif verb == "add":
                expected["new"] = values_of((4, 5), "f4", 1)
                options = {"chunks": (2, 2), "unlimited": draw(st.sampled_from(["dim_0", "dim_1"]))}
                slabio.save(expected["new"], path, "new", mode="a", **options)
            elif axes := [a for a, n in enumerate(expected["v"].shape) if limits[a] != n]:
                axis = draw(st.sampled_from(axes))
                steps, expected["v"] = extended(expected["v"], axis, draw(st.integers(1, 5)))
                slabio.save(steps, path, "v", append=f"dim_{axis}")
            check_file(by_h5py, path, expected)
        check_reads(draw, path, expected)


@st.composite
def virtual_sources(draw, folder, dtype):
    """A dataset in a file of its own, perhaps of another type."""
    number = len(list(Path(folder).iterdir()))
    shape = draw(st.sampled_from([(8, 8, 8), (8, 8), (64,)]))
    options = draw(st.sampled_from([{}, {"chunks": (3,) * len(shape), "compression": "gzip"}]))
    values = values_of(shape, draw(st.sampled_from([dtype] * 5 + ["u1"])), 2 * number)
    with h5py.File(Path(folder, f"{number}.h5"), "w") as file:
        file.create_dataset("frames", data=values, **options)
    return h5py.VirtualSource(f"{number}.h5", "frames", shape)


@examples
@given(st.data())
def test_virtual_datasets(data):
    draw, shape = data.draw, (4, 6, 5)
    dtype = draw(st.sampled_from(["<i2", ">f4"]))
    layout = h5py.VirtualLayout(shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        sources = draw(st.lists(virtual_sources(folder, dtype), min_size=1, max_size=2))
        for frame in draw(st.lists(st.integers(0, 3), max_size=4, unique=draw(st.booleans()))):
            source, (rows, columns) = draw(st.sampled_from(sources)), draw(boxes(shape[1:]))
            height, width = rows.stop - rows.start, columns.stop - columns.start
            step, start = draw(st.sampled_from([1, 1, 1, 2])), draw(st.integers(0, 2))
            step = step if height <= 3 else 1
            box = slice(start, start + height * step, step), slice(1, 1 + width)
            picks = {1: slice(start, start + height * width), 2: box, 3: (box[0], 5, box[1])}
            layout[frame, rows, columns] = source[picks[len(source.shape)]]
        with h5py.File(path := Path(folder, "master.h5"), "w") as file:
            file.create_virtual_dataset("v", layout, fillvalue=draw(st.sampled_from([None, -3])))
        check_reads(draw, path, by_h5py(path))


def create_variable(draw, file, name, lengths):
    """Write all of a variable, or a box that may leave it shorter than its dimensions."""
    dims = draw(st.lists(st.sampled_from(sorted(lengths)), min_size=1, max_size=3, unique=True))
    kinds = ["i2", "f4", "f8", "i1", "S1"] + ["u8", str] * (file.data_model == "NETCDF4")
    kind, shape = draw(st.sampled_from(kinds)), [lengths[dim] for dim in dims]
    dtype, options = np.dtype(object if kind is str else kind), {}
    if draw(st.booleans()):
        options["chunksizes"] = [draw(st.integers(1, n)) for n in shape]
    if kind is not str:
        options["compression"] = draw(st.sampled_from([None, "zlib"]))
        options["fletcher32"] = draw(st.booleans())
    if dtype.kind in "iuf" and draw(st.booleans()):
        dtype, options["endian"] = dtype.newbyteorder(">"), "big"
    marker = "z" if dtype.kind in "SO" else 77
    fill = draw(st.sampled_from([None, marker] + [False] * (kind is not str)))
    variable = file.createVariable(
        name, str if kind is str else dtype, dims, fill_value=fill, **options
    )
    variable.set_auto_maskandscale(False)
    # Without filling, a cell is defined only if it was written or lies past the variable's end.
    growing = [file.dimensions[dim].isunlimited() for dim in dims]
    ends = [
        draw(st.integers(1, n)) if grows else n for n, grows in zip(shape, growing, strict=True)
    ]
    variable[tuple(map(slice, ends))] = values_of(ends, dtype, draw(st.integers(0, 3)))
    return tuple(dims)


@examples
@given(st.data())
def test_netcdf4(data):
    draw, lengths = data.draw, {"t": 5, "u": 3, "x": 4}
    model = draw(st.sampled_from(["NETCDF4", "NETCDF4", "NETCDF4_CLASSIC"]))
    with tempfile.TemporaryDirectory() as folder:
        with netCDF4.Dataset(path := Path(folder, "a.nc"), "w", format=model) as file:
            if draw(st.booleans()):
                file.set_fill_off()
            growing = ["t", "u"] if model == "NETCDF4" and draw(st.booleans()) else ["t"]
            for dim, n in lengths.items():
                file.createDimension(dim, None if dim in growing else n)
            dims = {name: create_variable(draw, file, name, lengths) for name in "ab"}
            for dim in growing:
                name = draw(st.sampled_from([dim, f"along_{dim}"]))
                file.createVariable(name, "f8", (dim,))[:] = np.arange(lengths[dim])
                dims[name] = (dim,)
        expected = by_netcdf4(path)
        check_reads(draw, path, expected)
        for verb in draw(st.permutations(["region", "append", "add"])):
            if verb == "region":
                overwrite_region(draw, path, expected)
            elif verb == "add":
                dims["new"], expected["new"] = ("x", "y"), values_of((4, 2), "f4", 1)
                slabio.save(
                    slabio.from_local(expected["new"], dims=("x", "y")), path, "new", mode="a"
                )
            else:
                dim, count, steps = draw(st.sampled_from(growing)), draw(st.integers(1, 3)), {}
                for name in (name for name in dims if dim in dims[name]):
                    new, expected[name] = extended(expected[name], dims[name].index(dim), count)
                    if name == dim:
                        new = expected[name][-count:] = 1e6 + np.arange(count, dtype="f8")
                    steps[name] = slabio.from_local(new, dims=dims[name])
                slabio.save(steps, path, append=dim)
            check_file(by_netcdf4, path, expected)
        check_reads(draw, path, expected)
