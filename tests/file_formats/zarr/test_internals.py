"""A zarr that has moved one of the private names that slabio uses."""

import re

import numpy as np
import pytest
import zarr

import slabio
from slabio.file_formats.zarr import internals
from slabio.file_formats.zarr.metadata import _parsed
from tests.support import ROOT, assert_same


def test_no_other_module_imports_a_private_name():
    private = re.compile(r"(from|import) (zarr\.core|(zarr|numcodecs|imagecodecs)[\w.]*\._)")
    files = [path for path in (ROOT / "src").rglob("*.py") if private.search(path.read_text())]
    assert files == [ROOT / "src/slabio/file_formats/zarr/internals.py"]


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("ArrayConfig", {"v2", "v3", "text"}),
        ("ArraySpec", {"v2", "v3", "text"}),
        ("ArrayV2Metadata", {"v2"}),
        ("ArrayV3Metadata", {"v3", "text"}),
        ("BatchedCodecPipeline", {"text"}),
        ("V2Codec", {"v2"}),
        ("sync", {"text"}),
    ],
)
def test_a_missing_name_stops_only_what_needs_it(tmp_path, monkeypatch, name, lost):
    numbers, text = np.arange(3), np.array(["a", "bc"], object)
    arrays = {"v2": (numbers, 2), "v3": (numbers, 3), "text": (text, 3)}
    for kind, (values, version) in arrays.items():
        slabio.save(values, tmp_path / f"{kind}.zarr", zarr_format=version)
    assert not internals.problems()
    monkeypatch.setitem(internals._NAMES, name, ("zarr.moved", "this"))
    _parsed.cache_clear()
    message = f"zarr {zarr.__version__} has no zarr.moved.{name}"
    assert [problem.startswith(message) for problem in internals.problems()] == [True]
    for kind, (values, _) in arrays.items():
        if kind in lost:
            with pytest.raises(ImportError, match=re.escape(message)):
                slabio.load(tmp_path / f"{kind}.zarr")
        else:
            assert_same(slabio.load(tmp_path / f"{kind}.zarr").local, values)


def test_the_entry_point_never_breaks_zarr(mpi):
    script = """if True:
        import sys, pytest, zarr, zarr.core.codec_pipeline
        del zarr.core.codec_pipeline.BatchedCodecPipeline
        for library in "cftime h5py imagecodecs mpi4py netCDF4 polars click xxhash".split():
            sys.modules[library] = None
        array = zarr.create_array({}, shape=(2,), dtype="i2")
        array[:] = 3
        assert array[:].tolist() == [3, 3] and "slabio.zarr_pipeline" in sys.modules
        zarr.config.set({"codec_pipeline.path": "slabio.zarr_pipeline.Pipeline"})
        with pytest.raises(ImportError, match="has no zarr.core.codec_pipeline.Batched"):
            zarr.create_array({}, shape=(2,), dtype="i2")
    """
    mpi(0, "-c", script)
