"""Tables of numbers as delimited text, with columns of dates or text as their coordinates.

A read guesses the dialect from a sample (`sniff`), counts the rows on all ranks (`scan`,
`survey`), and parses the rows that a slab needs (`source`). Both passes work on *pieces*: runs of
whole rows of about a megabyte. Rows are parsed and formatted by the C `kernel` if they are of a
common form, and otherwise by `parse` and `formatting`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slabio.engine.commit.transaction import Stage
from slabio.engine.storage.ranges import File
from slabio.file_formats.base import (
    Ability,
    Catalog,
    FileWriter,
    Plan,
    Survey,
    finish_alone,
)
from slabio.file_formats.single import FileFormat

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat")


class Csv(FileFormat):
    name = "csv"
    suffixes = _SUFFIXES + tuple(suffix + ".gz" for suffix in _SUFFIXES)
    libraries = ("polars",)
    abilities = Ability.WRITE
    read_options = frozenset(
        {"sep", "decimal", "encoding", "header_lines", "columns", "missing", "transform"}
        | {"index", "dayfirst"}
    )
    write_options = frozenset(
        {"sep", "decimal", "encoding", "header", "decimals", "preamble", "index"}
    )

    def inspect_file(
        self, file: File, name: str | None, options: Mapping[str, Any], *, in_series: bool = False
    ) -> Catalog | Survey:
        from slabio.file_formats.csv.dialect import ReadOptions
        from slabio.file_formats.csv.scan import Scanner
        from slabio.file_formats.csv.sniff import guess_dialect
        from slabio.file_formats.csv.survey import CsvSurvey
        from slabio.file_formats.csv.text import TextFile
        from slabio.file_formats.csv.transform import inspect_transformed

        try:
            checked = ReadOptions.check(**{k: options[k] for k in self.read_options & set(options)})
        except (TypeError, ValueError) as error:
            raise type(error)(f"{file.path}: {error}") from None
        table = TextFile.detect(file, checked.encoding)
        with table.open() as text:
            dialect, sample = guess_dialect(text, checked)
        scanner = Scanner.from_sample(dialect, replace(checked, transform=None), sample)
        if checked.transform is not None:
            return inspect_transformed(table, scanner, checked.transform)
        survey = CsvSurvey(table, scanner, scanner.segments(table.end))
        return survey if len(survey.parts) > 1 else finish_alone(survey)

    def writer(self, stage: Stage, plan: Plan) -> FileWriter:
        from slabio.file_formats.csv.writer import CsvWriter

        return CsvWriter(stage, plan)


FORMAT = Csv()
