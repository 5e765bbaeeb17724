"""The tests of the format and the pipeline again, with the zarr that Python 3.12 gets."""

import os

import pytest

from tests.support import SOAK

FILES = [
    "tests/test_zarr_pipeline.py",
    *(f"tests/formats/zarr/test_{n}.py" for n in ("reading", "writing", "damage")),
]


@pytest.mark.timeout(1800)
def test_with_python_3_12(mpi):
    if not (python := os.environ.get("SLABIO_PYTHON312")):
        pytest.skip("SLABIO_PYTHON312 does not name a Python 3.12 with slabio and zarr 3.4")
    files = FILES if SOAK else FILES[:2]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    result = mpi(0, *arguments, python=os.path.abspath(python), timeout=1700)
    assert "passed" in result.stdout and "zarr 3.1" not in result.stdout
