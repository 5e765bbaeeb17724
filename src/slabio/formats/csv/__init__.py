"""Tables of numbers as delimited text.

A read guesses the dialect from a sample (`guess`), counts the rows of bounded pieces on all
ranks (`scan`, `survey`), and parses the pieces that a slab touches (`source`, `parse`).
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slabio.engine.staging import Stage
from slabio.formats.base import Ability, Catalog, Format, Plan, Survey, Writer, finish_alone

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat")


class Csv(Format):
    name = "csv"
    suffixes = _SUFFIXES + tuple(suffix + ".gz" for suffix in _SUFFIXES)
    libraries = ("polars",)
    abilities = Ability.WRITE
    read_options = frozenset(
        {"sep", "decimal", "encoding", "header_lines", "columns", "missing", "transform"}
    )
    write_options = frozenset({"sep", "decimal", "encoding", "header", "decimals", "preamble"})

    def inspect(self, path: str, name: str | None, options: Mapping[str, Any]) -> Catalog | Survey:
        from slabio.formats.csv.dialect import ReadOptions
        from slabio.formats.csv.scan import Scanner
        from slabio.formats.csv.sniff import guess_dialect
        from slabio.formats.csv.survey import CsvSurvey
        from slabio.formats.csv.text import TextFile
        from slabio.formats.csv.transform import inspect_transformed

        try:
            settled = ReadOptions.check(**options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None
        file = TextFile.detect(path, settled.encoding)
        with file.open() as text:
            dialect, sample = guess_dialect(text, settled)
        scanner = Scanner.from_sample(dialect, replace(settled, transform=None), sample)
        if settled.transform is not None:
            return inspect_transformed(file, scanner, settled.transform)
        survey = CsvSurvey(file, scanner, scanner.parts(file.end))
        return survey if len(survey.parts) > 1 else finish_alone(survey)

    def writer(self, stage: Stage, plan: Plan) -> Writer:
        from slabio.formats.csv.writer import CsvWriter

        return CsvWriter(stage, plan)


FORMAT = Csv()
