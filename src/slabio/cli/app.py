"""The subcommands and their options. Each gives its exit status."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click
from click import argument

import slabio
from slabio.cli import output, process
from slabio.cli.arguments import (
    Wanted,
    combined,
    parse_chunks,
    parse_concat,
    parse_pack,
    parse_renames,
    parse_sel,
    parse_select,
    parse_topology,
    parse_variables,
    read_points,
)
from slabio.parallel.comm import team_of

Subcommand = Callable[..., int]
Decorator = Callable[[Subcommand], Subcommand]


class _Command(click.Command):
    """A subcommand that refuses a repeated option, of which click would keep only the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                raise click.BadParameter("it can be given only once", ctx, option)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        output.flags[:] = [flag for p in self.params for flag in (*p.opts, *p.secondary_opts)]
        return super().invoke(ctx)


class _Commands(click.Group):
    command_class = _Command
    group_class = type


def _option(usage: str, help: str, parse: Callable[[Any], Any] = str, **settings: Any) -> Decorator:
    """Declare an option from its names and its value's placeholder, such as ``"-x --drop NAME"``.

    The subcommand gets what `parse` makes of the text. With ``multiple=True`` that is a list.
    """
    *names, metavar = usage.split()

    def parsed(_: click.Context, option: click.Parameter, text: Any) -> Any:
        try:
            if option.multiple:
                return list(map(parse, text))
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    help += " Repeatable." if settings.get("multiple") else ""
    return click.option(
        *names, type=str, metavar=metavar, callback=parsed, help=help, show_default=True, **settings
    )


_repeatable = functools.partial(_option, multiple=True)


def _flag(name: str, help: str, **settings: Any) -> Decorator:
    return click.option(name, is_flag=True, help=help, **settings)


def _all_of(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def _tolerance(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise ValueError(f"{value} is not a tolerance; it must be 0 or more")
    return value


_paths = argument("paths", metavar="PATH...", nargs=-1, required=True)
_sources_and_target = _all_of(
    argument("sources", metavar="SRC...", nargs=-1, required=True),
    argument("target", metavar="DST"),
)
_drop = _repeatable("-x --drop NAME", "Not this variable.")
_names = _all_of(_repeatable("-v --variable NAME", "Only this variable."), _drop)
_by_coordinate = _all_of(
    _option(
        "--sel VALUES",
        "Cells by coordinate, as 'time=2000-06..2001-08,lat=30..60,lev=850'.",
        parse_sel,
    ),
    _option("--points FILE", "The cell nearest to each row of a CSV file such as name,lat,lon."),
)
_select = _option(
    "--select CELLS",
    "Cells by number, as 'time=0:48:2,z=-1,x=[1,5]', or by position, as '0,:,::2'.",
    parse_select,
)
_overwrite = _flag("--overwrite", "Replace DST if it exists.")
_unsupported = _option(
    "--unsupported error|skip", "What to do about variables that DST cannot hold.", default="error"
)
_missing = _repeatable("--missing VALUE", "A further value that marks missing cells.", float)
_progress = _flag(
    "--progress/--no-progress", "Draw a progress bar. By default on a terminal.", default=None
)
_topology = functools.partial(
    _option, "--topology P,Q,R", "ParFlow's ranks along x, y and z.", parse_topology
)
_pfb_files = _all_of(
    argument("files", metavar="FILE...", nargs=-1, required=True),
    _topology(required=True),
    click.option(
        "--faces",
        type=click.Choice(["x", "y", "z", "none"]),
        help="The axis of a velocity's faces. By default told from the file.",
    ),
)


def _reading(command: Subcommand) -> Subcommand:
    """Add the options that say how to read and join a source.

    The subcommand first gets a `Wanted` that has no paths yet. It holds these options, and
    ``--drop``, ``--sel`` and ``--points`` if the subcommand declares them.
    """

    @functools.wraps(command)
    def run(stack: Any, concat: Any, format: Any, read: list[str], **given: Any) -> int:
        options = combined(read, **{key: given.pop(key) for key in ("order", "duplicates", "join")})
        choice = {key: value for key in ("drop", "sel", "points") if (value := given.pop(key, ()))}
        if "points" in choice:
            team = team_of(process.ranks())
            choice["points"] = team.from_root(lambda: read_points(choice["points"]))
        return command(Wanted((), None, stack, concat, format, options, choice=choice), **given)

    return _all_of(
        _option("--stack DIM", "Join files along a new first dimension of this name."),
        _option(
            "--concat DIM",
            "Join files along this dimension or axis, or tiles along several, as 'y,x'.",
            parse_concat,
        ),
        _option("--order coords|given", "Join files by their coordinate, or as listed."),
        _option("--duplicates first|last", "Of steps with the same coordinate, keep this one."),
        _option("--join override", "Take what is not joined from the first file, unchecked."),
        _option("--format NAME", "The source's format, where it cannot be told."),
        _repeatable("--read KEY=VALUE", "An option of the source's format."),
    )(run)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(slabio.__version__, message="slabio %(version)s", help="Show the version.")
def app() -> None:
    """Inspect, convert, edit, compare and plot large arrays, alone or under mpiexec.

    A source is a file, a store, a URL, a ParFlow run, or many files: a list, a quoted glob or a
    folder.

    Exit status: 0 for success, 1 for a difference or a failed check, 2 for an error.
    """


@app.command()
@_paths
@_flag("--json", "Print JSON.")
@_flag("--stats", "Read all values for minimum, mean, maximum, missing cells.")
@_names
@_by_coordinate
@_missing
@_progress
@_reading
def info(
    reading: Wanted, paths: Sequence[str], variable: list[str], json: bool, **given: Any
) -> int:
    """Show the variables of a source, or the nodes of a cache."""
    from slabio.cli.info import run

    return run(reading.of(paths, variable), as_json=json, **given)


@app.command()
@_sources_and_target
@_names
@_repeatable("--rename OLD=NEW", "A variable's name in DST; NEW will do for the only one.")
@_by_coordinate
@_select
@_option("--dtype TYPE", "Cast, as to float32.")
@_flag(
    "--decode/--no-decode",
    "Unpack values and turn missing ones into NaN. By default only where needed.",
    default=None,
)
@_flag("--mask", "Decode, and mask the cells outside the valid range too.")
@_option("--chunks LENGTHS", "As '1,64,64' or 'time=1,y=64'.", parse_chunks)
@_option("--compression NAME", "gzip, zstd, blosc or none.")
@_option("--level N", "Of the compression.", int)
@_option("--keepbits N", "Round floats to N bits of mantissa.", int)
@_option("--max-error E", "Round floats so that none is off by more than E.", float)
@_option("--pack TYPE", "As 'int16' or 'int16,SCALE,OFFSET'.", parse_pack)
@_repeatable("--variables NAME:KEY=VALUE", "A storage option of one variable, as 'T:keepbits=10'.")
@_option("--netcdf-format NAME", "netcdf4, cdf1, cdf2 or cdf5.")
@_topology()
@_option("--memory SIZE", "The budget of each rank.", default="1GiB")
@_overwrite
@_flag("--add", "Keep what DST holds, and add to it.")
@_option("--append DIM", "Add steps to DST; with --duplicates first, only those that it lacks.")
@_unsupported
@_option("--to NAME", "The format of DST, whatever its extension.")
@_repeatable("--write KEY=VALUE", "An option of DST's format.")
@_progress
@_reading
def convert(
    reading: Wanted,
    sources: Sequence[str],
    target: str,
    variable: list[str],
    rename: list[str],
    decode: bool | None,
    mask: bool,
    variables: list[str],
    overwrite: bool,
    add: bool,
    to: str | None,
    write: list[str],
    **given: Any,
) -> int:
    """Copy variables into any format, within a memory budget.

    The extension of DST gives the format.
    """
    from slabio.cli.convert import run_convert

    if overwrite and add:
        raise ValueError("--overwrite replaces DST, so it does not go with --add")
    if mask and decode is False:
        raise ValueError("--mask decodes the values, so it does not go with --no-decode")
    options = combined(write, **{key: given.pop(key) for key in ("topology", "netcdf_format")})
    is_one_name = len(rename) == 1 and "=" not in rename[0]
    return run_convert(
        reading.of(sources, variable, target),
        target,
        mode="w" if overwrite else "a" if add or given["append"] else "x",
        rename=rename[0] if is_one_name else parse_renames(rename) or None,
        decode="mask" if mask else decode,
        variables=parse_variables(variables) or None,
        format=to,
        target_options=options,
        **given,
    )


@app.command()
@_sources_and_target
@_names
@_overwrite
@_unsupported
@_progress
@_reading
def index(
    reading: Wanted,
    sources: Sequence[str],
    target: str,
    variable: list[str],
    overwrite: bool,
    **given: Any,
) -> int:
    """Write where every chunk lies, as kerchunk references.

    DST ends in .json, .parq or .parquet.
    """
    from slabio.cli.convert import run_index

    wanted = reading.of(sources, variable, target)
    return run_index(wanted, target, mode="w" if overwrite else "x", **given)


@app.command()
@_paths
@_option("-v --variable NAME", "The variable or group of --set and --delete; by default the root.")
@_repeatable("--set settings KEY=TEXT", "Set an attribute; numbers as 'KEY:int32=1,2'.")
@_repeatable("--delete KEY", "Delete an attribute.")
@_repeatable("--rename OLD=NEW", "Rename a variable.")
@_repeatable("-x --drop NAME", "Remove a variable.")
def edit(**given: Any) -> int:
    """Change attributes, rename and drop variables, in place.

    Each PATH is HDF5, netCDF or Zarr, and gets all the changes or none.
    """
    from slabio.cli.edit import run

    return run(**given)


@app.command()
@argument("a")
@argument("b")
@_option("--rtol X", "Cells agree if |A - B| <= atol + rtol * |B|.", _tolerance, default="0")
@_option("--atol X", "The absolute tolerance.", _tolerance, default="0")
@_repeatable("-v --variable NAME", "Only this one. Twice: in A, then in B.")
@_drop
@_by_coordinate
@_select
@_flag("--attrs", "Compare attributes too.")
@_flag(
    "--decode/--no-decode", "Compare unpacked values (the default), or stored ones.", default=True
)
@_progress
@_reading
def diff(
    reading: Wanted, a: str, b: str, rtol: float, atol: float, variable: list[str], **given: Any
) -> int:
    """Count the cells in which two sources differ, and find the worst.

    B is the reference, and may have another format.
    """
    from slabio.cli.diff import Tolerance, run

    if len(variable) > 2:
        raise ValueError("give --variable once, or once for each source; --drop leaves some out")
    both = [reading.of([a], variable[:1]), reading.of([b], variable[-1:])]
    return run(both, tolerance=Tolerance(rtol, atol), **given)


@app.command()
@_paths
@_option("-o --output path FILE", "The picture: .png, .svg or .pdf.", required=True)
@_option("-v --variable NAME", "What to draw.")
@_by_coordinate
@_select
@_option("--vmin X", "The scale's lower end.", float)
@_option("--vmax X", "The scale's upper end.", float)
@_option("--cmap NAME", "A Matplotlib colour map.", default="viridis")
@_missing
@_reading
def plot(
    reading: Wanted,
    paths: Sequence[str],
    variable: str | None,
    vmin: float | None,
    vmax: float | None,
    cmap: str,
    **given: Any,
) -> int:
    """Draw a 2-D slice as a map, or a 1-D one as a line.

    Of further leading dimensions the last cell is taken: the last step, ParFlow's top layer.
    """
    from slabio.cli.plot import Scale, run

    wanted = reading.of(paths, [variable] if variable else [])
    return run(wanted, scale=Scale(vmin, vmax, cmap), **given)


@app.group(no_args_is_help=False)
def pfb() -> None:
    """Check and redistribute ParFlow's input files."""


@pfb.command()
@_pfb_files
def check(files: Sequence[str], topology: tuple[int, int, int], faces: str | None) -> int:
    """Tell whether ParFlow would read files and their .dist rightly on a topology."""
    from slabio.cli.pfb import run_check

    return run_check(list(files), topology, faces)


@pfb.command()
@_pfb_files
def dist(files: Sequence[str], topology: tuple[int, int, int], faces: str | None) -> int:
    """Rewrite files and their .dist for a topology, in place and atomically."""
    from slabio.cli.pfb import run_dist

    return run_dist(list(files), topology, faces)


@app.command()
def doctor() -> int:
    """Show the set-up, and what is wrong with it."""
    from slabio.cli.doctor import run

    return run()
