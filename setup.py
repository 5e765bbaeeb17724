"""The optional C routines. Without a compiler, NumPy and polars do their work."""

import os
from glob import glob

from setuptools import Extension, setup

ROUTINES = {
    "engine.native._copies": ["engine/native/_copies.c"],
    "engine.native._kernels": ["engine/native/_kernels.c"],
    "engine.native._objects": ["engine/native/_objects.c"],
    "engine.native._reads": ["engine/native/_reads.c"],
    "file_formats.csv._kernel": ["file_formats/csv/_parse.c", "file_formats/csv/_format.c"],
}

setup(
    ext_modules=[
        Extension(
            f"slabio.{name}",
            [f"src/slabio/{source}" for source in sources],
            depends=sorted(glob("src/slabio/engine/native/*.h")),
            extra_compile_args=["-O3"],
            optional="CIBUILDWHEEL" not in os.environ,  # A published wheel must have them all.
            py_limited_api=True,
        )
        for name, sources in ROUTINES.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
