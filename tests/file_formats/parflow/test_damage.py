"""Damaged metadata and logs give right data or a `FormatError`."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slabio
from slabio.file_formats.parflow.metadata import read_times
from tests.counting import memory_cap
from tests.file_formats.parflow.support import HEADING, field, log_of, make_run, metadata, values
from tests.file_formats.pfb.support import pack, renew, write
from tests.support import assert_holds

SECRET = values(1234)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run's folder, with files beside it that are not its own."""
    outside = tmp_path_factory.mktemp("outside")
    for name in ("secret.pfb", "secret.00000.pfb"):
        write(outside / name, SECRET)
    (outside / "run").mkdir()
    make_run(outside / "run")
    return outside / "run"


@pytest.mark.parametrize("start", ["../", "met/../../", "{}/", "/..{}/"])
@pytest.mark.parametrize("key", ["file", "file-series"])
def test_names_never_lead_outside_the_folder(home, start, key):
    document = metadata()
    name = start.format(home.parent) + ("secret.pfb" if key == "file" else "secret.%05d.pfb")
    document["inputs"]["secret"] = field({key: name, "time-range": [0, 0]})
    with pytest.warns(UserWarning, match="'secret' is left out: .* outside the run's folder"):
        assert "secret" not in slabio.open(make_run(home, document))


def test_a_run_that_was_started_by_its_path_can_be_moved(home):
    document = metadata()
    document["inputs"]["porosity"] = field({"file": "/scratch/gone/r.out.porosity.pfb"})
    assert_holds(slabio.load(make_run(home, document), "porosity"), values(99))


def test_a_vast_range_of_steps_costs_nothing(home):
    with pytest.warns(UserWarning, match="lacks step 3"):
        assert slabio.load(make_run(home, metadata(0, 2**31 - 1)), "pressure").shape[0] == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "Expecting value"),
        (b"[" * 10**5, "recursion"),
        (b"\xff\x00\xfe", "not the metadata"),
        (b"[]", "an object with 'domains'"),
        (json.dumps(metadata()).replace("[4, 3, 2]", "[4, 3, 1e99]"), "cell-extent"),
        (json.dumps(metadata()).replace("[4, 3, 2]", "[4, 3, 2000000000]"), "does not fit"),
        (json.dumps(metadata()).replace("%05d", "%s"), "no pattern"),
        (json.dumps(metadata()).replace("%05d", "%0999999999d"), "no pattern"),
        (json.dumps(metadata()).replace('"porosity"', '"pressure"'), "two fields"),
        (json.dumps(metadata()).replace('"porosity"', '"x"'), "name of a coordinate"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_damaged_metadata_is_named(home, text, message):
    path = make_run(home)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(slabio.FormatError, match=message):
        slabio.open(path)


def places_in(node, path=()):
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from places_in(child, (*path, key))


def full_metadata():
    document = metadata()
    keys = {"Solver.Nonlinear.VariableDz": "True", "dzScale.Type": "nzList"}
    keys |= {f"Cell.{layer}.dzScale.Value": "0.5" for layer in range(2)}
    document["inputs"]["configuration"]["data"] = keys
    item = {"file-series": "N.%06d_to_%06d.pfb", "times-between": [1, 2, 2], "component": "x"}
    document["inputs"]["wind"] = field(item, "surface", "pfb 2d timeseries")
    return document


NAMES = ["../secret.pfb", "../secret.%05d.pfb", "r.out.press.%05d.pfb", "r.out.porosity.pfb", "."]
NAMES += ["%d%d", "%d/%d.pfb", "a" * 5000 + "/b.pfb", "x-face", "surface", "1e999", "\0", "\ud800"]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 5)
    | st.integers()
    | st.just(10**400)
    | st.floats()
    | st.sampled_from(NAMES)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=1)
    ),
    max_leaves=3,
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(list(places_in(full_metadata()))), st.sampled_from([*NAMES, ...]) | JSON)
@memory_cap()
@pytest.mark.sweep
def test_fuzzed_metadata(home, place, value):
    parent = document = full_metadata()
    for key in place[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    write(home / "N.000001_to_000002.pfb", values(7))
    try:
        dataset = slabio.open(make_run(home, document))
    except slabio.FormatError:
        return
    own = {plane.tobytes() for seed in (0, 1, 2, 7, 50, 51, 52, 99) for plane in values(seed)}
    for name, variable in dataset.items():
        cells = variable[...]
        assert cells.shape == variable.shape
        if cells.ndim > 1:
            for plane in cells.reshape(-1, 3, 4):
                assert plane.tobytes() in own or np.isnan(plane).all(), name


ROWS = [(0.0, 0), (0.5, None), (1.25, 1), (1e5, 2)]
TIMES = {file: time for time, file in ROWS if file is not None}


def test_a_log_cut_anywhere_gives_only_true_times(folder):
    text = log_of(ROWS).encode()
    for size in range(len(HEADING), len(text) + 1):
        renew(folder / "log", text[:size])
        assert read_times(folder / "log").items() <= TIMES.items()
    (folder / "log").write_bytes(b"x" * 10**6 + b"\n" + text.replace(b"\n", b"\r\n"))
    assert read_times(folder / "log") == TIMES


@pytest.mark.parametrize("time", ["nan", "1e999", "1.2.5", "-1.0", "1" * 10**5], ids=len)
def test_a_garbled_row_is_named(home, time):
    path = make_run(home)
    (home / "r.out.log").write_text(log_of(ROWS).replace("1.250000e+00", time))
    with pytest.raises(slabio.FormatError, match=r"r\.out\.log, line 9"):
        slabio.open(path)


@given(st.integers(0, 500), st.binary(min_size=1, max_size=9))
@memory_cap()
def test_fuzzed_logs(home, at, noise):
    """A changed digit cannot be noticed, but the rows that are left alone must stay right."""
    text = log_of(ROWS).encode()
    renew(home / "fuzzed.log", data := text[:at] + noise + text[at:])
    try:
        times = read_times(home / "fuzzed.log")
    except slabio.FormatError:
        return
    assert len(times.items() - TIMES.items()) <= 1, data
    assert np.isfinite(list(times.values())).all()


def test_an_unlisted_field_with_a_damaged_step_is_an_error_to_read_there(tmp_path):
    for step, corners in enumerate([(0, 1, 2, 3), (0, 1, 1, 3), (0, 1, 2, 3)]):
        subgrids = [((0, 0, x), np.ones((2, 3, 1))) for x in corners]
        (tmp_path / f"r.out.extra.{step:05d}.pfb").write_bytes(pack((2, 3, 4), subgrids))
    run = make_run(tmp_path)
    assert slabio.open(run)["extra"][::2].all()
    with pytest.raises(slabio.FormatError, match=r"extra.00001.pfb is inconsistent.* uncovered"):
        slabio.convert(run, tmp_path / "run.nc")
