"""What a release promises: its public signatures, and files that it wrote.

``python -m tests.compatibility.releases`` records this version in a folder of its own. The
folders of released versions are never changed, so a new public name needs a new version number.
"""

import inspect
import json
from pathlib import Path

import numpy as np
import typer.main

import slabio
import slabio.heat
from slabio.cli.app import app

HERE = Path(__file__).parent
VALUES = np.array([[1.5, -0.0, np.nan], [4.0, 1e-300, -6.25]])
FILES = {
    "contiguous.h5": {},
    "gzip.h5": {"compression": "gzip"},
    "blosc.h5": {"compression": "blosc"},
    "contiguous.nc": {},
    "zstd.nc": {"compression": "zstd", "unlimited": "y"},
    "v3.zarr": {},
    "v2.zarr": {"zarr_format": 2},
    "sharded.zarr": {"chunks": (1, 2), "shards": (2, 4)},
    "plain.npy": {},
    "plain.csv": {},
    "two.pfb": {"topology": (2, 1, 1)},
}


def parameters(function):
    """Each parameter's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def interface():
    """Every public name, with the parameters of those that can be called."""
    found = {}
    for module in (slabio, slabio.heat):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            found[full] = parameters(value) if inspect.isfunction(value) or name == "Cache" else []
            if inspect.isclass(value) and not issubclass(value, Exception):
                for key, member in inspect.getmembers(value):
                    if not key.startswith("_"):
                        found[f"{full}.{key}"] = (
                            parameters(member) if inspect.isfunction(member) else []
                        )
    commands = {"slabio": typer.main.get_command(app)}
    while commands:
        name, command = commands.popitem()
        found |= {f"{name} {flag}": [] for p in command.params for flag in p.opts if flag[0] == "-"}
        commands |= {f"{name} {key}": sub for key, sub in getattr(command, "commands", {}).items()}
        found[name] = []
    return found


def record(folder):
    folder.mkdir(exist_ok=True)
    lines = [
        f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(interface().items())
    ]
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    coords = {"x": ([0.5, 1.5, 2.5], {"units": "km"})}
    array = slabio.distribute(VALUES, dims=("y", "x"), coords=coords, attrs={"units": "°C"})
    for name, options in FILES.items():
        slabio.save(array, folder / name, "v", **options)


if __name__ == "__main__":
    record(HERE / slabio.__version__)
