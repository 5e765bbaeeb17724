"""``python -m benchmarks [MODULE ...]``: run the benchmarks, print a table, and draw a chart."""

import argparse
import importlib
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import report

MODULES = [
    "steps",
    "variables",
    "layouts",
    "lazy",
    "calls",
    "copies",
    "archive",
    "command",
    "hdf5",
    "filters",
    "compression",
    "reads",
    "lossy",
    "parallel",
    "pfb",
    "zarr_rows",
    "zarr_shuffle",
    "pipeline",
    "csv_rows",
    "many",
    "remote",
    "references",
    "heat_rows",
    "cache",
    "scale",
    "shortcuts",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=", ".join(MODULES))
    parser.add_argument("--folder", help="where the files go; by default the temporary folder")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the table and the chart")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.modules) - set(MODULES)):
        parser.error(f"there is no module {unknown[0]}; choose from {', '.join(MODULES)}")
    modules = {name: [] for name in arguments.modules or MODULES}
    print(report.HEADER, flush=True)
    for name, found in modules.items():
        with tempfile.TemporaryDirectory(prefix="slabio-bench-", dir=arguments.folder) as folder:
            for row in importlib.import_module(f"benchmarks.{name}").rows(Path(folder)):
                print(report.line(row), flush=True)
                found.append(row)
    rows = [row for found in modules.values() for row in found]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "bench.json").write_text(json.dumps([asdict(row) for row in rows], indent=1))
    (arguments.out / "bench.md").write_text("\n".join([report.HEADER, *map(report.line, rows), ""]))
    report.draw(modules, arguments.out / "bench.png")
    print(f"\n{report.summary(rows)}\nThe table and the chart are in {arguments.out}/")


main()
