"""What datasets, variables and arrays show of themselves, and `Dataset.to_xarray`."""

from html.parser import HTMLParser

import numpy as np
import pytest

import slabio
from tests.counting import io_counters
from tests.loading.archive import by_xarray, write_archive
from tests.support import assert_same

HOSTILE = "</td><script>alert(1)</script><img src=x onerror='a()'>\x1b[2J$x$"


def parsed(page):
    """Return the tags and the text of some HTML."""
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page)
    return tags, " ".join(texts)


def test_units_and_ranges_are_shown(tmp_path):
    write_archive(tmp_path, ["tas"])
    dataset = slabio.open(tmp_path, concat="time")
    for shown in (dataset, dataset["tas"], dataset["tas"].load()):
        assert "(time: 24, lev: 3, lat: 36, lon: 48) float32 [K]" in repr(shown)
        assert "time (time: 24) float64 [360_day] 2000-01-16 to 2001-12-16 by 1 month" in repr(
            shown
        )
        assert "[degrees_north] 87.5 to -87.5 by -5" in repr(shown)
        assert "2000-01-16 to 2001-12-16 by 1 month" in parsed(shown._repr_html_())[1]
    assert "1000 to 500" in repr(dataset["lev"])


def test_no_data_is_read_and_a_lost_file_is_still_shown(tmp_path):
    write_archive(tmp_path, ["tas"], [2000])
    dataset = slabio.open(path := tmp_path / "tas_2000.nc")
    repr(dataset)
    with io_counters() as counted:
        repr(dataset)
    assert counted["rchar"] < path.stat().st_size / 4
    path.unlink()
    assert "lat (lat: 36)" in repr(dataset["tas"])


def test_users_text_stays_text(tmp_path):
    name = HOSTILE.replace("/", "")
    labels = {name: np.array([HOSTILE, "b"], object)}
    array = slabio.distribute([1, 2], dims=[name], coords=labels, attrs={"units": HOSTILE, name: 1})
    slabio.save(array, path := tmp_path / "<i>.h5", f"v{name}", attrs={name: HOSTILE})
    dataset = slabio.open(path)
    for shown in (array, dataset, dataset[f"v{name}"]):
        tags, text = parsed(shown._repr_html_())
        assert tags <= {"div", "b", "span", "table", "tr", "th", "td", "details", "summary"}
        assert "<script>alert(1)</script>" in text
        assert "\x1b" not in repr(shown)


@pytest.mark.parametrize("options", [{}, {"chunks": {}}], ids=str)
def test_to_xarray_is_lazy(tmp_path, options):
    write_archive(tmp_path)
    expected = by_xarray(tmp_path).sel(lev=850)
    dataset = slabio.open(tmp_path, concat="time", sel={"lev": 850})
    dataset.to_xarray(**options)
    with io_counters() as counted:
        lazy = dataset.to_xarray(**options)
    assert counted["rchar"] < expected.nbytes / 4
    assert lazy["time"].values.tolist() == expected["time"].values.tolist()
    assert_same(lazy["tas"].values, expected.values)
