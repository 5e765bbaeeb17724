"""Tables of numbers as delimited text, with columns of dates or text as their coordinates.

A read finds the table and its dialect from the file's first and last lines (`outline`). The ranks
then count its rows and settle its type, and later parse the rows that a slab needs (`survey`). Both
passes work on *pieces*: runs of whole rows of about a megabyte. The C `routines` parse plain
numbers and dates, and polars parses everything else (`fields`).
"""

from collections.abc import Mapping
from typing import Any

from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.ranges import File
from slabio.file_formats.base import Ability, Catalog, FileWriter, Plan, Survey
from slabio.file_formats.single import FileFormat

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat")


class Csv(FileFormat):
    name = "csv"
    suffixes = _SUFFIXES + tuple(suffix + ".gz" for suffix in _SUFFIXES)
    libraries = ("polars",)
    abilities = Ability.WRITE | Ability.MISSING
    read_options = frozenset(
        {"sep", "decimal", "encoding", "header_lines", "footer_lines", "comments", "columns"}
        | {"index", "dayfirst", "missing", "transform", "max_inflated", "empty_rows"}
    )
    write_options = frozenset(
        {"sep", "decimal", "encoding", "header", "decimals", "preamble", "footer", "index"}
    )

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog | Survey:
        from slabio.file_formats.csv import dialect, survey, text

        try:
            checked = dialect.ReadOptions.check(
                {key: options[key] for key in options if key in self.read_options}
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"{file.path}: {error}") from None
        with text.open_text(file, checked.encoding, checked.max_inflated) as (content, opened):
            if (function := options.get("transform")) is None:
                return survey.inspect(content, opened, checked, in_series)
            from slabio.file_formats.csv import transform

            return transform.inspect(content, opened, checked, function)

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        from slabio.file_formats.csv.writer import CsvWriter

        return CsvWriter(stage, plan)


FORMAT = Csv()
