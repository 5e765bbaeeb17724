"""The subcommands and their options. Each gives its exit status."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import slabio
from slabio.cli import output, process
from slabio.cli.arguments import (
    Wanted,
    combined,
    parse_chunks,
    parse_concat,
    parse_faces,
    parse_pack,
    parse_renames,
    parse_sel,
    parse_select,
    parse_topology,
    parse_variables,
    read_points,
)
from slabio.parallel.comm import team_of

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
pfb = typer.Typer(rich_markup_mode=None, help="Check and redistribute ParFlow's input files.")
app.add_typer(pfb, name="pfb")


class _Command(TyperCommand):
    """A subcommand that refuses a repeated option, of which typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                raise typer.BadParameter("it can be given only once", ctx, param_hint=option.opts)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        output.flags[:] = [flag for p in self.params for flag in (*p.opts, *p.secondary_opts)]
        return super().invoke(ctx)


def _option(metavar: str, help: str, *names: str, parse: Callable[[Any], Any] | None = None) -> Any:
    """Declare an option that takes a value. With `parse`, the subcommand gets what that returns."""

    def callback(value: Any) -> Any:
        try:
            return value if value is None or parse is None else parse(value)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return Option(*names, metavar=metavar, callback=callback, help=help)


def _tolerance(value: float) -> float:
    if not value >= 0:
        raise ValueError(f"{value} is not a tolerance; it must be 0 or more")
    return value


Select = Annotated[
    str | None,
    _option(
        "CELLS",
        "Cells by dimension, as 'time=0:48:2,z=-1,x=[1,5]', or by position, as '0,:,::2'.",
        parse=parse_select,
    ),
]
Sel = Annotated[
    str | None,
    _option(
        "VALUES",
        "Cells by coordinate, as 'time=2000-06..2001-08,lat=30..60,lev=850'. Before --select.",
        parse=parse_sel,
    ),
]
Points = Annotated[
    str | None, _option("FILE", "The cell nearest to each row of a CSV file such as name,lat,lon.")
]
Concat = Annotated[
    str | None,
    _option(
        "DIM",
        "Join files along this dimension or axis, or tiles along several, as 'y,x'.",
        parse=parse_concat,
    ),
]
Order = Annotated[
    str | None, _option("coords|given", "Join files by their coordinate, or as listed.")
]
Duplicates = Annotated[
    str | None, _option("first|last", "Of steps with the same coordinate, keep this one.")
]
Join = Annotated[
    str | None, _option("override", "Take what is not joined from the first file, unchecked.")
]
_TOPOLOGY = _option("P,Q,R", "ParFlow's ranks along x, y and z.", parse=parse_topology)
Read = Annotated[
    list[str] | None, _option("KEY=VALUE", "An option of the source's format. Repeatable.")
]
Stack = Annotated[
    str | None, _option("DIM", "Join files along a new first dimension of this name.")
]
Variables = Annotated[
    list[str] | None, _option("NAME", "Only this variable. Repeatable.", "--variable", "-v")
]
Drop = Annotated[
    list[str] | None, _option("NAME", "Not this variable. Repeatable.", "--drop", "-x")
]
Format = Annotated[str | None, _option("NAME", "The source's format, where it cannot be told.")]
Paths = Annotated[list[str], Argument(metavar="PATH", help="A file, store, run or series.")]
Sources = Annotated[list[str], Argument(metavar="SRC", help="Files, URLs, a glob or a folder.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace DST if it exists.")]
Unsupported = Annotated[
    str, _option("error|skip", "What to do about variables that DST cannot hold.")
]
Missing = Annotated[
    list[float] | None, _option("VALUE", "A further value that marks missing cells.")
]
Progress = Annotated[
    bool | None, Option(help="Draw a progress bar. By default on a terminal.", show_default=False)
]
Faces = Annotated[
    str | None,
    _option(
        "x|y|z|none",
        "The axis of a velocity's faces. By default told from the file.",
        parse=parse_faces,
    ),
]


def _reading(
    stack: Stack = None,
    concat: Concat = None,
    order: Order = None,
    duplicates: Duplicates = None,
    join: Join = None,
    format: Format = None,
    read: Read = None,
) -> Wanted:
    """Gather the options that say how to read and join, for a source that has no paths yet."""
    joining = {"order": order, "duplicates": duplicates, "join": join}
    return Wanted((), None, stack, concat, format, combined(read or (), **joining))


def _points(path: str | None) -> dict[str, list[Any]] | None:
    """Read the file of ``--points`` on rank 0. Collective, if there is one."""
    return None if path is None else team_of(process.ranks()).from_root(lambda: read_points(path))


def _reading_command(command: Callable[..., int]) -> None:
    """Declare a subcommand that has the options of `_reading`, whose result it takes first."""
    shared = inspect.signature(_reading).parameters
    parameters = [*inspect.signature(command).parameters.values(), *shared.values()][1:]

    @functools.wraps(command)
    def run(**given: Any) -> int:
        return command(_reading(**{name: given.pop(name) for name in shared}), **given)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(cls=_Command)(run)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"slabio {slabio.__version__}")
        raise typer.Exit


@app.callback()
def _slabio(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Inspect, convert, edit, compare and plot large arrays, alone or under mpiexec.

    Exit status: 0 for success, 1 for a difference or a failed check, 2 for an error.
    """


@_reading_command
def info(
    reading: Wanted,
    paths: Paths,
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    stats: Annotated[
        bool, Option("--stats", help="Read all values for minimum, mean, maximum, missing cells.")
    ] = False,
    variable: Variables = None,
    drop: Drop = None,
    sel: Sel = None,
    points: Points = None,
    missing: Missing = None,
    progress: Progress = None,
) -> int:
    """Show the variables of a source, or the nodes of a cache."""
    from slabio.cli.info import run

    wanted = reading.of(paths, variable, drop=drop, sel=sel, points=_points(points))
    return run(wanted, as_json=json, stats=stats, missing=missing or (), progress=progress)


@_reading_command
def convert(
    reading: Wanted,
    sources: Sources,
    target: Annotated[str, Argument(metavar="DST", help="Its extension gives the format.")],
    variable: Variables = None,
    drop: Drop = None,
    rename: Annotated[
        list[str] | None,
        _option("OLD=NEW", "A variable's name in DST; NEW will do for the only one. Repeatable."),
    ] = None,
    sel: Sel = None,
    points: Points = None,
    select: Select = None,
    dtype: Annotated[str | None, _option("TYPE", "Cast, as to float32.")] = None,
    decode: Annotated[
        bool | None,
        Option(help="Unpack values and turn missing ones into NaN. By default only where needed."),
    ] = None,
    mask: Annotated[
        bool, Option("--mask", help="Decode, and mask the cells outside the valid range too.")
    ] = False,
    chunks: Annotated[
        str | None, _option("LENGTHS", "As '1,64,64' or 'time=1,y=64'.", parse=parse_chunks)
    ] = None,
    compression: Annotated[str | None, _option("NAME", "gzip, zstd, blosc or none.")] = None,
    level: Annotated[int | None, _option("N", "Of the compression.")] = None,
    keepbits: Annotated[int | None, _option("N", "Round floats to N bits of mantissa.")] = None,
    max_error: Annotated[
        float | None, _option("E", "Round floats so that none is off by more than E.")
    ] = None,
    pack: Annotated[
        str | None, _option("TYPE", "As 'int16' or 'int16,SCALE,OFFSET'.", parse=parse_pack)
    ] = None,
    variables: Annotated[
        list[str] | None,
        _option(
            "NAME:KEY=VALUE", "A storage option of one variable, as 'T:keepbits=10'. Repeatable."
        ),
    ] = None,
    netcdf_format: Annotated[
        str | None, _option("NAME", "netcdf4 (the default), cdf1, cdf2 or cdf5.")
    ] = None,
    topology: Annotated[str | None, _TOPOLOGY] = None,
    memory: Annotated[str, _option("SIZE", "The budget of each rank.")] = "1GiB",
    overwrite: Overwrite = False,
    add: Annotated[bool, Option("--add", help="Keep what DST holds, and add to it.")] = False,
    append: Annotated[
        str | None,
        _option("DIM", "Add steps to DST; with --duplicates first, only those that it lacks."),
    ] = None,
    unsupported: Unsupported = "error",
    to: Annotated[str | None, _option("NAME", "The format of DST, whatever its extension.")] = None,
    write: Annotated[
        list[str] | None, _option("KEY=VALUE", "An option of DST's format. Repeatable.")
    ] = None,
    progress: Progress = None,
) -> int:
    """Copy variables into any format, within a memory budget."""
    from slabio.cli.convert import run_convert

    if overwrite and add:
        raise ValueError("--overwrite replaces DST, so it does not go with --add")
    if mask and decode is False:
        raise ValueError("--mask decodes the values, so it does not go with --no-decode")
    is_one_name = rename is not None and len(rename) == 1 and "=" not in rename[0]
    return run_convert(
        reading.of(sources, variable, target, drop=drop, sel=sel, points=_points(points)),
        target,
        progress,
        mode="w" if overwrite else "a" if add or append else "x",
        append=append,
        rename=(rename[0] if is_one_name else parse_renames(rename)) if rename else None,
        select=select,
        dtype=dtype,
        decode="mask" if mask else decode,
        chunks=chunks,
        compression=compression,
        level=level,
        keepbits=keepbits,
        max_error=max_error,
        pack=pack,
        variables=parse_variables(variables) if variables else None,
        memory=memory,
        unsupported=unsupported,
        format=to,
        target_options=combined(write or (), topology=topology, netcdf_format=netcdf_format),
    )


@_reading_command
def index(
    reading: Wanted,
    sources: Sources,
    target: Annotated[str, Argument(metavar="DST", help="It ends in .json, .parq or .parquet.")],
    variable: Variables = None,
    drop: Drop = None,
    overwrite: Overwrite = False,
    unsupported: Unsupported = "error",
    progress: Progress = None,
) -> int:
    """Write where every chunk lies, as kerchunk references."""
    from slabio.cli.convert import run_index

    wanted, mode = reading.of(sources, variable, target, drop=drop), "w" if overwrite else "x"
    return run_index(wanted, target, progress, mode=mode, unsupported=unsupported)


@app.command(cls=_Command)
def edit(
    paths: Annotated[list[str], Argument(metavar="PATH", help="HDF5, netCDF or Zarr.")],
    variable: Annotated[
        str | None,
        _option("NAME", "The variable or group of --set and --delete.", "--variable", "-v"),
    ] = None,
    settings: Annotated[
        list[str] | None,
        _option("KEY=TEXT", "Set an attribute; numbers as 'KEY:int32=1,2'. Repeatable.", "--set"),
    ] = None,
    delete: Annotated[list[str] | None, _option("KEY", "Delete an attribute. Repeatable.")] = None,
    rename: Annotated[
        list[str] | None, _option("OLD=NEW", "Rename a variable. Repeatable.")
    ] = None,
    drop: Annotated[
        list[str] | None, _option("NAME", "Remove a variable. Repeatable.", "--drop", "-x")
    ] = None,
) -> int:
    """Change attributes, and rename and drop variables, in place and atomically."""
    from slabio.cli.edit import parse_attrs, run

    attrs = parse_attrs(settings or (), delete or ())
    return run(paths, variable, attrs, parse_renames(rename or ()), drop or [])


@_reading_command
def diff(
    reading: Wanted,
    a: Annotated[str, Argument(metavar="A", help="A file, store, run, quoted glob or folder.")],
    b: Annotated[str, Argument(metavar="B", help="The reference, in any format.")],
    rtol: Annotated[
        float, _option("X", "Cells agree if |A - B| <= atol + rtol * |B|.", parse=_tolerance)
    ] = 0,
    atol: Annotated[float, _option("X", "The absolute tolerance.", parse=_tolerance)] = 0,
    variable: Annotated[
        list[str] | None,
        _option("NAME", "Only this one. Twice: in A, then in B.", "--variable", "-v"),
    ] = None,
    drop: Drop = None,
    sel: Sel = None,
    points: Points = None,
    select: Select = None,
    attrs: Annotated[bool, Option("--attrs", help="Compare attributes too.")] = False,
    decode: Annotated[bool, Option(help="Compare unpacked values, not stored ones.")] = True,
    progress: Progress = None,
) -> int:
    """Count the cells in which two sources differ, and find the worst."""
    from slabio.cli.diff import Tolerance, run

    names = variable or []
    if len(names) > 2:
        raise typer.BadParameter("give it once, or once for each source", param_hint="--variable")
    choice: dict[str, Any] = {"drop": drop, "sel": sel, "points": _points(points)}
    both = [reading.of([a], names[:1], **choice), reading.of([b], names[-1:], **choice)]
    return run(both, select, Tolerance(rtol, atol), attrs=attrs, decode=decode, progress=progress)


@_reading_command
def plot(
    reading: Wanted,
    paths: Paths,
    picture: Annotated[str, _option("FILE", "The picture: .png, .svg or .pdf.", "--output", "-o")],
    variable: Annotated[str | None, _option("NAME", "What to draw.", "--variable", "-v")] = None,
    sel: Sel = None,
    points: Points = None,
    select: Select = None,
    vmin: Annotated[float | None, _option("X", "The scale's lower end.")] = None,
    vmax: Annotated[float | None, _option("X", "The scale's upper end.")] = None,
    cmap: Annotated[str, _option("NAME", "A Matplotlib colour map.")] = "viridis",
    missing: Missing = None,
) -> int:
    """Draw a 2-D slice as a map, or a 1-D one as a line.

    Of further leading dimensions the last cell is taken: the last step, ParFlow's top layer.
    """
    from slabio.cli.plot import Scale, run

    wanted = reading.of(paths, [variable] if variable else [], sel=sel, points=_points(points))
    return run(wanted, picture, select, Scale(vmin, vmax, cmap), missing or ())


@pfb.command(cls=_Command)
def check(
    files: Annotated[list[str], Argument(metavar="FILE")],
    topology: Annotated[str, _TOPOLOGY],
    faces: Faces = None,
) -> int:
    """Tell whether ParFlow would read files and their .dist rightly on a topology."""
    from slabio.cli.pfb import run_check

    return run_check(files, topology, faces)


@pfb.command(cls=_Command)
def dist(
    files: Annotated[list[str], Argument(metavar="FILE")],
    topology: Annotated[str, _TOPOLOGY],
    faces: Faces = None,
) -> int:
    """Rewrite files and their .dist for a topology, in place and atomically."""
    from slabio.cli.pfb import run_dist

    return run_dist(files, topology, faces)


@app.command(cls=_Command)
def doctor() -> int:
    """Show the set-up, and what is wrong with it."""
    from slabio.cli.doctor import run

    return run()
