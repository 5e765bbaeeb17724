"""Columns of dates or text become coordinates along the rows, and `index=` writes them back."""

import csv

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import slabio
from slabio.cli import main
from slabio.file_formats.csv import survey, writer
from tests.file_formats.csv.support import assert_identical, labels
from tests.support import assert_holds, on_root

GAUGE = (
    "date,station,level,flow\n"
    "2020-01-31 00:00:00,Zürich,1.5,12.0\n"
    '2020-02-01 06:30:00,"Bern, Aare",2.25,NaN\n'
    ",NA,0.75,4.0\n"
)


def along_rows(array):
    return {name: c.values.tolist() for name, c in array.coords.items() if c.dims == ("row",)}


def dates(load_text, fields, piece=2**20, **options):
    text = "t;v\n" + "".join(f"{field};1\n" for field in fields)
    return load_text(text, piece, **options).coords["t"].values


@pytest.mark.parametrize("piece", [2**20, 9])
def test_a_gauge_file_loads_as_pandas_reads_it(load_text, engine, tmp_path, piece):
    array = load_text(GAUGE, piece)
    table = pd.read_csv(tmp_path / "table.csv", parse_dates=["date"])
    assert_identical(array.local, table[["level", "flow"]].to_numpy())
    assert labels(array) == ["level", "flow"]
    np.testing.assert_array_equal(array.coords["date"].values, table["date"].to_numpy())
    assert along_rows(array)["station"] == ["Zürich", "Bern, Aare", "NA"]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        *[
            (field, "2020-03-25")
            for field in [
                *["2020-03-25", "2020/3/25", "25.03.2020", "25.3.2020", "25.03.20", "25/03/2020"],
                *["3/25/2020", "3/25/20", "25-03-2020", "25-Mar-20", "25 March 2020", "25MAR2020"],
                *["Mar 25, 2020", "Wednesday, March 25, 2020", '" 2020-03-25"', "2020-03-24 24:00"],
            ]
        ],
        ("2020-03", "2020-03-01"),
        ("01.02.2020", "2020-02-01"),
        ("5/5/2020", "2020-05-05"),
        ("1650-01-01T06:30", "1650-01-01T06:30"),
        ("3/25/2020 12:05 AM", "2020-03-25T00:05"),
        ("3/25/2020 1:05:09 PM", "2020-03-25T13:05:09"),
        ("2020-03-25T01:00:00+02:00", "2020-03-24T23:00"),
        ("2020-03-25 01:00-0330", "2020-03-25T04:30"),
        ("2020-03-25T01:00:00.25Z", "2020-03-25T01:00:00.250"),
        ("2020-03-25 01:00:00.000000001", "2020-03-25T01:00:00.000000001"),
    ],
)
def test_forms_of_dates(load_text, field, expected):
    assert dates(load_text, [field])[0] == np.datetime64(expected)


@pytest.mark.parametrize("piece", [2**20, 5])
def test_any_row_settles_day_and_month_or_else_the_option_must(load_text, piece):
    fields = ["01/01/2020", "01/02/2020"]
    with pytest.raises(slabio.FormatError, match=r"line 3, column 1 .*'01/02/2020'.*dayfirst="):
        dates(load_text, fields, piece)
    for last, dayfirst, day in [("13/02/2020", True, "02-01"), ("02/13/2020", False, "01-02")]:
        assert dates(load_text, fields, piece, dayfirst=dayfirst)[1] == np.datetime64(f"2020-{day}")
        assert dates(load_text, [*fields, last], piece)[1] == np.datetime64(f"2020-{day}")
        with pytest.raises(slabio.FormatError, match="line 4, column 1"):
            dates(load_text, [*fields, last], piece, dayfirst=not dayfirst)


def test_a_column_may_mix_forms_of_dates(load_text):
    fields = ["31.12.69 24:00", "NA", " 1.1.2020 0:30+01:00", "5 Sept 0050", "20160101:0010"]
    expected = ["1970-01-01", "NaT", "2019-12-31T23:30", "0050-09-05", "2016-01-01T00:10"]
    assert_identical(dates(load_text, fields).view("i8"), np.array(expected, "M8[s]").view("i8"))


@pytest.mark.parametrize(
    ("comments", "expected"), [(True, ["A1", "A3"]), (False, ["A1", "#2", "A3"])]
)
def test_labels_that_start_with_a_hash(load_text, engine, comments, expected):
    array = load_text("well,level\nA1,1.5\n#2,2.5\nA3,3.5\n", comments=comments)
    assert along_rows(array) == {"well": expected}
    array = load_text('well,level\n# checked\nA #1,1.5\n"#2",2.5\n# by hand, twice\n')
    assert along_rows(array) == {"well": ["A #1", "#2"]}


@pytest.mark.parametrize(
    "text",
    [
        "t,s,a,b\n2020-01-01,x y,,\n2020-01-02,z,1.5,2\n",
        "From;2020-01-01\n\nt;s;a;b\n-;-;m;m³/s\n01.01.2020;x y;NA;NA\n02.01.2020;z;1,5;2\n",
        't s a b\n2020-01-01T00:00 "x y" nan nan\n2020-01-02T00:00 z 1.5 2\n',
        "t\ts\ta\tb\nJan 1, 2020\tx y\t\t\nJan 2, 2020\tz\t1.5\t2\n",
    ],
)
def test_a_first_row_without_numbers_is_data(load_text, text):
    array = load_text(text)
    assert_identical(array.local, [[np.nan, np.nan], [1.5, 2]])
    assert (labels(array), along_rows(array)["s"]) == (["a", "b"], ["x y", "z"])


def test_options_choose_the_index(load_text):
    text = "id,year,site,v\n007,2019,x,1.5\n12,2020,3,2.5\n"
    array = load_text(text, index=["id", 1, "site"])
    assert along_rows(array) == {"id": ["007", "12"], "year": [2019, 2020], "site": ["x", "3"]}
    assert labels(array) == ["v"]
    assert along_rows(load_text(GAUGE, columns=["flow"])) == {}
    assert list(along_rows(load_text(GAUGE, columns=["flow", "station"]))) == ["station"]
    assert list(along_rows(load_text(GAUGE, columns=["flow"], index="date"))) == ["date"]
    with pytest.raises(slabio.FormatError, match="not a number"):
        load_text(GAUGE, index=False)
    with pytest.raises(ValueError, match="no column for the array"):
        load_text("a\n1\n", index="a")


@pytest.mark.parametrize("piece", [2**20, 9])
def test_a_named_index_is_text_where_numbers_or_dates_would_spoil_it(load_text, piece):
    text = f"n,day,v\n{2**60 + 1},2000-02-29,1\n0.5,2000-02-30,2\n"
    expected = {"n": [str(2**60 + 1), "0.5"], "day": ["2000-02-29", "2000-02-30"]}
    assert along_rows(load_text(text, piece, index=[0, 1])) == expected


def test_coordinates_get_names_that_a_variable_can_have(load_text):
    array = load_text(",data,Date/Time,data,v\na,b,2020-01-01,c,1\n")
    assert list(along_rows(array)) == ["column_0", "data_", "Date_Time", "data__"]
    assert array.coords["Date_Time"].attrs == {"long_name": "Date/Time"}


@pytest.mark.parametrize("options", [{}, {"sep": " "}, {"decimal": ",", "encoding": "utf-16"}])
def test_index_writes_the_coordinates_back(load_text, tmp_path, options):
    array, path = load_text(GAUGE), tmp_path / "out.csv"
    slabio.save(array, path, index=True, **options)
    assert options or path.read_text() == GAUGE
    xr.testing.assert_identical(slabio.load(path).to_xarray(), array.to_xarray())
    slabio.save(array, path, index="station", header=["h", "q"])
    assert path.read_text().startswith("station,h,q\nZürich,1.5,12.0\n")
    with pytest.raises(ValueError, match="'site' is not a coordinate along 'row'"):
        slabio.save(array, path, index="site")


def test_labels_stay_text_and_are_never_formulas(tmp_path):
    names = ["=1+1", "007", "", "#1", 'a "b"\nc', "'x", "5%"]
    array = slabio.distribute(np.arange(7), dims=["n"], coords={"id": ("n", names)}, name="v")
    slabio.save(array, tmp_path / "a.csv", index=True)
    table = pd.read_csv(tmp_path / "a.csv", dtype=str, keep_default_na=False)
    assert table["id"].tolist() == ["'=1+1", "'007", *names[2:]]
    assert along_rows(slabio.load(tmp_path / "a.csv", index="id")) == {"id": names}


@pytest.mark.parametrize(
    ("calendar", "expected"), [("standard", "2000-03-01 12:00:00"), ("360_day", "2000-02-30T12")]
)
def test_cf_times_are_written_as_dates(tmp_path, calendar, expected):
    time = ("time", [0, 2.5], {"units": "days since 2000-02-28", "calendar": calendar})
    xr.Dataset({"q": ("time", [1, 2])}, {"time": time}).to_netcdf(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", tmp_path / "a.csv", index=True)
    table = pd.read_csv(tmp_path / "a.csv")
    assert table["q"].tolist() == [1, 2]
    assert table["time"][1].startswith(expected)


def test_times_in_fractions_of_a_day_are_written_as_whole_seconds(tmp_path):
    time = ("time", 737_000 + np.array([1, 2]) / 3, {"units": "days since 0001-01-01"})
    slabio.save(
        slabio.distribute(np.arange(2), dims=["time"], coords={"time": time}), tmp_path / "a.csv"
    )
    expected = cftime.num2date(737_000, "days since 0001-01-01").strftime("%Y-%m-%d")
    assert pd.read_csv(tmp_path / "a.csv")["time"].tolist() == [
        f"{expected} {h}:00:00" for h in ("08", "16")
    ]


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_xarray_finds_the_dates_after_a_conversion(load_text, tmp_path, suffix):
    array = load_text(GAUGE)
    slabio.convert(tmp_path / "table.csv", tmp_path / f"a.{suffix}")
    with xr.open_dataset(tmp_path / f"a.{suffix}") as dataset:
        np.testing.assert_array_equal(dataset["data"]["date"], array.coords["date"].values)
        assert dataset["data"]["station"].values.tolist() == along_rows(array)["station"]
    slabio.convert(tmp_path / f"a.{suffix}", tmp_path / "back.csv", index=True)
    assert (tmp_path / "back.csv").read_text() == GAUGE


def test_the_command_takes_the_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("t,v\n01/02/2020,1\n03/02/2020,2\n")
    assert (
        main(["convert", "a.csv", "b.csv", "--read", "dayfirst=true", "--write", "index=true"]) == 0
    )
    assert (tmp_path / "b.csv").read_text() == "t,v\n2020-02-01,1\n2020-02-03,2\n"
    assert main(["info", "b.csv", "--stats"]) == 0
    assert "datetime64" in capsys.readouterr().out
    assert main(["diff", "b.csv", "b.csv"]) == main(["plot", "b.csv", "-o", "b.png"]) == 0


@pytest.mark.collective
@pytest.mark.parametrize("cells", [2, 20])
def test_ranks_share_the_coordinates_and_write_them_back(folder, monkeypatch, cells):
    monkeypatch.setattr(survey, "PIECE", 100)
    monkeypatch.setattr(writer, "UNIT_CELLS", cells)
    values, days = np.arange(123).reshape(41, 3) / 2, pd.date_range("2020-01-01", periods=41)
    table = pd.DataFrame(values, columns=list("abc"))
    table.insert(0, "day", days)
    table.insert(1, "site", [f"x,\n{n % 7}" for n in range(41)])
    on_root(lambda: table.to_csv(folder / "a.csv", index=False, date_format="%d/%m/%Y"))
    for split in (0, 1):
        array = slabio.load(folder / "a.csv", split=split)
        assert_holds(array, values)
        np.testing.assert_array_equal(array.coords["day"].values, days)
        slabio.save(array, folder / "b.csv", index=True)
        assert on_root((folder / "b.csv").read_text) == table.to_csv(index=False)
    joined = slabio.load([folder / "a.csv", folder / "b.csv"], concat="row", select=np.s_[39:43])
    np.testing.assert_array_equal(joined.coords["day"].values, days[[39, 40, 0, 1]])


@pytest.mark.collective
@pytest.mark.parametrize("row", [0, 2000])
@pytest.mark.parametrize("label", ["01646500", -(2**53) - 1, str(10**19 * 8 + 1)])
@pytest.mark.parametrize("value", [2.5, 2])
def test_ids_and_long_integers_stay_exact(folder, monkeypatch, engine, row, label, value):
    monkeypatch.setattr(survey, "PIECE", 2**13)
    ids = [type(label)(10_000_000 + n) for n in range(3500)]
    ids[row] = label
    path = folder / "log.csv"
    on_root(lambda: path.write_text("id,flow\n" + "".join(f"{n},{value}\n" for n in ids)))
    array = slabio.load(path)
    if isinstance(label, int) and isinstance(value, int):
        assert_holds(array, np.c_[ids, np.full(3500, value)])
    else:
        assert along_rows(array) == {"id": ids}
        assert_holds(array, np.full((3500, 1), value))
    assert slabio.load(path, index=False).shape == (3500, 2)


def test_integers_are_rounded_only_on_request(load_text, engine):
    text = f"site,t,v\nx,{2**60},0.5\ny,{2**60 + 1},1.5\n"
    with pytest.raises(slabio.FormatError, match=r"'t'.* would round; pass index=\[0, 1\]"):
        load_text(text, index="site")
    assert along_rows(load_text(text, index=[0, 1]))["t"] == [2**60, 2**60 + 1]
    assert load_text(text, columns=["t"]).local.tolist() == [[2**60], [2**60 + 1]]
    assert load_text(text, columns=[1, 2], index=False).local[1].tolist() == [2.0**60, 1.5]


def test_long_integers_beside_empty_fields_are_masked(load_text, engine):
    assert load_text(f"a,b\n{2**60 + 1},\nNA,3\n").local.tolist() == [[2**60 + 1, None], [None, 3]]


@pytest.mark.parametrize("by_way_of", ["csv", "nc", "zarr"])
def test_a_copy_keeps_dates_labels_and_units(tmp_path, by_way_of):
    text = (
        "Date/Time,site,t_ns,depth,flow\nUTC,id,ns,m,cfs\n"
        "2024-01-31,01646500,1700000000123456789,1.5,2.0\n"
        "2024-02-01,12345678,1700000000123456790,2.5,NaN\n"
    )
    (tmp_path / "in.csv").write_text(text)
    slabio.convert(tmp_path / "in.csv", tmp_path / f"copy.{by_way_of}")
    slabio.convert(tmp_path / f"copy.{by_way_of}", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == text


def test_series_at_stations_become_a_column_of_dates_and_one_for_each_station(tmp_path):
    coords = {
        "time": ("time", [0, 1.5], {"units": "days since 2000-02-28"}),
        "height": ("time", [2, 3]),
        "point": [0, 1],
        "lat": ("point", [46.9, 47.4]),
        "name": ("point", ["Bern", "Zürich"]),
    }
    xr.Dataset({"t": (("time", "point"), [[1.5, 2], [3, 4]])}, coords).to_netcdf(tmp_path / "a.nc")
    slabio.convert(tmp_path / "a.nc", tmp_path / "a.csv")
    expected = "time,Bern,Zürich\n2000-02-28 00:00:00,1.5,2.0\n2000-02-29 12:00:00,3.0,4.0\n"
    assert (tmp_path / "a.csv").read_text() == expected
    slabio.convert(tmp_path / "a.nc", tmp_path / "a.csv", index=False, header=False)
    assert (tmp_path / "a.csv").read_text() == "1.5,2.0\n3.0,4.0\n"


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%Y%m%dT%H%M%S+01:30"])
def test_dates_of_one_width_are_those_of_numpy(load_text, engine, form):
    seconds = np.random.default_rng(0).integers(-(10**10), 2 * 10**10, 3000).astype("M8[s]")
    ends = np.array(["1900-03", "2000-03", "2024-03", "2100-03", "1970-01"], "M8[s]")
    dates = np.concatenate([seconds, ends - 1, ends])
    table = load_text("t,v\n" + "".join(f"{date:{form}},1.5\n" for date in dates.tolist()))
    assert_identical(table.coords["t"].values.view("i8"), dates.view("i8") - 5400 * ("+" in form))


@pytest.mark.parametrize("date", ["2100-02-29 00:00", "2024-13-01 00:00", "2024-04-00 00:00"])
def test_an_impossible_date_among_dates_of_one_width(load_text, date):
    with pytest.raises(slabio.FormatError, match=r"line 12,.*is not a date"):
        load_text("t,v\n{0}{1},1.5\n{0}".format("2024-01-31 06:00,1.5\n" * 10, date))


@pytest.mark.parametrize("sep", ", ")
def test_dates_and_numbers_are_written_before_their_rows(tmp_path, engine, sep):
    dates = np.array(["2024-01-31T06", "NaT", "1969-12-31T23"], "M8[s]")
    coords = {"t": ("row", dates), "n": ("row", [5, -100, 20])}
    table = slabio.from_local([[1], [2], [3]], dims=("row", "x"), coords=coords, comm=slabio.SELF)
    slabio.save(table, tmp_path / "a.csv", sep=sep, index=["t", "n"], header=False)
    with open(tmp_path / "a.csv") as file:
        assert list(csv.reader(file, delimiter=sep)) == [
            ["2024-01-31 06:00:00", "5", "1"],
            ["", "-100", "2"],
            ["1969-12-31 23:00:00", "20", "3"],
        ]


@pytest.mark.parametrize("names", [["NA"], ["nan", "null"], ["flow"], ["flow", "NA"]])
@pytest.mark.parametrize("sites", [["a", "b"], ["NA", "NA"], ["", ""], ["", "None"], ["NA", "b"]])
def test_names_and_labels_that_are_words_for_missing_come_back(tmp_path, names, sites):
    values = np.arange(0.5, 2 * len(names)).reshape(2, -1)
    coords = {"site": (("row",), np.array(sites)), "column": np.array(names)}
    table = xr.DataArray(values, coords, ("row", "column"))
    slabio.save(table, tmp_path / "a.csv")
    back = slabio.load(tmp_path / "a.csv")
    assert back.local.tolist() == values.tolist()
    assert along_rows(back) == {"site": sites}
    assert back.coords["column"].values.tolist() == names


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array(["NaT", "2024-01-31", "2024-02-01"], "M8[D]"), None),
        (np.array(["NaT"] * 3, "M8[s]"), [""] * 3),
        (np.array(["01/02/2024", "2024-01-31", "north"]), None),
    ],
)
def test_gaps_and_stray_dates_among_labels_cost_no_row_or_column(tmp_path, labels, expected):
    """A first row of ``,0`` is also how pandas names the one column of an array."""
    coords = {"time": ("row", labels), "column": ["count"]}
    slabio.save(xr.DataArray([[0], [5], [7]], coords, ("row", "column")), tmp_path / "a.csv")
    back = slabio.load(tmp_path / "a.csv")
    assert back.local.tolist() == [[0], [5], [7]]
    np.testing.assert_array_equal(back.coords["time"].values, expected or labels)


def test_a_lone_name_of_several_words_is_no_title(tmp_path):
    coords = {"column": ["air temperature"], "units": ("column", ["K"])}
    slabio.save(xr.DataArray([[280.5], [281.5]], coords, ("row", "column")), tmp_path / "a.csv")
    back = slabio.load(tmp_path / "a.csv")
    assert {name: one.values.tolist() for name, one in back.coords.items()} == {
        "column": ["air temperature"],
        "units": ["K"],
    }
