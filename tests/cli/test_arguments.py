"""The languages of the options, against Python's own subscripts and against noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabio.cli import output
from slabio.cli.app import app
from slabio.cli.arguments import combined, parse_chunks, parse_select, parse_topology
from slabio.geometry.selection import parse_selection
from tests.counting import memory_cap

integers = st.integers(-12, 12)
steps = st.none() | integers.filter(bool)
picks = (
    integers
    | st.builds(slice, st.none() | integers, st.none() | integers, steps)
    | st.lists(integers, max_size=4)
)
names = st.text(st.characters(exclude_characters=",[]"), min_size=1).filter(
    lambda s: s == s.strip()
)
noise = st.text() | st.lists(
    st.sampled_from([*"xyz=,:[]-+ 019._\n\0٣", "...", "9" * 19, "9" * 5000]), max_size=12
).map("".join)


def spelled(pick, space):
    if isinstance(pick, slice):
        parts = (pick.start, pick.stop, pick.step)
        return f"{space}:".join("" if part is None else str(part) for part in parts)
    return f"{space}{pick}"


@given(st.dictionaries(names, picks, min_size=1), st.sampled_from(["", " "]))
def test_select_by_name(select, space):
    text = ",".join(f"{space}{dim}={spelled(pick, space)}" for dim, pick in select.items())
    assert parse_select(text) == select


@given(st.lists(picks, min_size=1), st.sampled_from(["", " "]))
def test_select_by_position_reads_as_python_does(select, space):
    text = ",".join(spelled(pick, space) for pick in select) + ",..."
    assert parse_select(text) == eval(f"np.s_[{text}]", {"np": np})


@given(noise)
@memory_cap()
def test_any_text_is_a_selection_or_a_plain_error(text):
    try:
        selection = parse_selection(parse_select(text), (3, 4, 5), ("z", "y", "x"))
    except (ValueError, KeyError, IndexError) as error:
        assert str(error)
    else:
        for index, n in zip(selection.indices, (3, 4, 5), strict=True):
            assert all(0 <= cell < n for cell in index)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an index"),
        ("x=1,", "names no dimension"),
        ("x=1,2", "names no dimension"),
        ("=3", "names no dimension"),
        ("x=1,x=2", "twice"),
        ("x=1.5", "not an index"),
        ("x=::0", "zero"),
        ("x=1:2:3:4", "not an index"),
        ("x=[1,a]", "'a' is not an integer"),
        ("...,...", "only one"),
    ],
)
def test_bad_selections_say_why(text, message):
    with pytest.raises(ValueError, match=message):
        parse_select(text)


def test_chunks_topology_and_options():
    assert [parse_chunks(t) for t in ("8", "1,-1", "y=4")] == [8, (1, -1), {"y": 4}]
    assert parse_topology("4,2,1") == parse_topology("4x2x1") == (4, 2, 1)
    for text in ("4,2", "0,1,1", "a,b,c", "1,1,1,1"):
        with pytest.raises(ValueError, match="three positive integers"):
            parse_topology(text)
    pairs = ["a=;", "b=,", "c=1,2", "d=false", r"e=\t", "f=hours since 2020-10-01", "g='1'", "h="]
    assert list(combined(pairs).values()) == [
        *(";", ",", (1, 2), False, "\t", "hours since 2020-10-01", "1", "")
    ]


def options_of(command, path=""):
    for name, sub in getattr(command, "commands", {}).items():
        yield from options_of(sub, f"{path} {name}")
    for option in command.params if path else ():
        if option.opts[0].startswith("-") and not option.multiple:
            yield path, option


def test_no_option_of_any_command_is_dropped_when_it_is_repeated(cli):
    options = list(options_of(app))
    assert len(options) > 70
    for path, option in options:
        value = "" if option.is_flag else "1"
        err = cli(f"{path} {option.opts[0]} {value} {option.opts[-1]} {value}", status=2).err
        assert option.opts[0] in err and "only once" in err


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ('pass mode="w" or mode="a".', "pass --overwrite or --add."),
        ('or pass join="override"; or duplicates=', "or pass --join override; or --duplicates"),
        ('for concat=("y", "x"), and', "for --concat y,x, and"),
        ('pass decode=False, or decode="mask"', "pass --no-decode, or --mask"),
        ('with select={"row": slice(-1)}, or', "with --select row=:-1, or"),
        (
            "so max_error=0.5 is (netcdf_format='cdf1')",
            "so --max-error 0.5 is (--netcdf-format cdf1)",
        ),
        ('pass sep=";" or mask=False', """pass --read 'sep=";"' or --read mask=False"""),
        ("shards= needs zarr_format=3", "--write shards= needs --write zarr_format=3"),
        ("/data/level=3/a.nc has no 'a level=3 b'; rewind= at x=0:5", None),
    ],
)
def test_keyword_arguments_are_shown_as_flags(cli, message, shown):
    cli("convert absent.nc b.nc", status=2)
    assert output.with_flags(message) == (shown or message)
