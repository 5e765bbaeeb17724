"""The optional C kernels. Without a compiler, NumPy and polars do their work."""

from setuptools import Extension, setup

KERNELS = {
    "engine._copies": ["engine/_copies.c"],
    "engine._kernels": ["engine/_kernels.c"],
    "engine._objects": ["engine/_objects.c"],
    "formats.csv._kernel": ["formats/csv/_parse.c", "formats/csv/_format.c"],
}

setup(
    ext_modules=[
        Extension(
            f"slabio.{name}",
            [f"src/slabio/{source}" for source in sources],
            depends=["src/slabio/engine/vectorised.h", "src/slabio/engine/planes.h"],
            extra_compile_args=["-O3"],
            optional=True,
            py_limited_api=True,
        )
        for name, sources in KERNELS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
