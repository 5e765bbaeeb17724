import sys
from pathlib import Path

import h5py
import matplotlib.image
import numpy as np
import pytest

import slabio
from slabio.cli import plot as drawing


@pytest.fixture
def plot(cli, monkeypatch):
    """Run the command, and give the axes that it drew."""
    figures, draw = [], drawing.draw
    monkeypatch.setattr(drawing, "draw", lambda *a: figures.append(draw(*a)) or figures[-1])

    def run(line, *more):
        result = cli(f"plot -o p.png {line}", *more)
        assert result.out.startswith("wrote p.png") and not result.err
        return figures[-1].axes

    return run


def test_map(plot, climate):
    axes, bar = plot("climate.nc -v tas")
    (mesh,) = axes.collections
    np.testing.assert_array_equal(mesh.get_array().filled(np.nan), climate[-1])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("x [m]", "y [m]")
    assert (axes.get_xlim(), axes.get_ylim()) == ((-5, 45), (-5, 35))
    assert bar.get_ylabel() == "air temperature [K]" and mesh.get_clim() == (100, 119)
    assert axes.get_title() == "climate.nc, time[5] = 2020-02-20\n1 of 20 cells missing"
    pixels = matplotlib.image.imread("p.png")[..., :3]
    assert 0.02 < (np.abs(pixels - 0.85) < 0.01).all(axis=-1).mean() < 0.05


def test_line_over_dates(plot, climate):
    (axes,) = plot("climate.nc -v tas --select y=2,x=3 --vmin -5")
    (line,) = axes.lines
    assert line.get_ydata().tolist() == climate[:, 2, 3].tolist()
    assert line.get_xdata()[1] == np.datetime64("2020-01-11")
    assert axes.get_ylabel() == "air temperature [K]" and axes.get_ylim()[0] == -5


def test_layers_have_their_thickness(plot):
    coords = {"z": [1.0, 3.0, 4.05], "dz": ("z", [2.0, 2.0, 0.1])}
    slabio.save(slabio.distribute(np.eye(3), dims=("z", "x"), coords=coords), "a.nc")
    edges = plot("a.nc")[0].collections[0].get_coordinates()[:, 0, 1]
    assert edges.tolist() == pytest.approx([0, 2, 4, 4.1])


def test_curvilinear_grid(plot):
    y, x = np.mgrid[:3, :4] * 1.0
    coords = {"lon": (x + y, {"units": "degrees_east"}), "lat": (y, {"units": "degrees_north"})}
    slabio.save(slabio.distribute(x, dims=("j", "i"), coords=coords), "a.nc")
    assert plot("a.nc")[0].get_xlabel() == "lon [degrees_east]"


def test_reads_only_what_it_draws(plot):
    # Eight terabytes, of which one chunk was ever written.
    with h5py.File("vast.h5", "w") as file:
        vast = file.create_dataset("v", (10**6, 2 * 10**5, 5), "f8", chunks=(1, 10**4, 5))
        vast[7, 0] = 3
    axes, _ = plot("vast.h5 --select 7")
    values = axes.collections[0].get_array()
    assert values.shape == (1198, 5) and values.sum() == 15
    assert "1 in 167 along dim_1" in axes.get_title()


def test_names_are_text(plot):
    Path("$a^$.csv").write_text("$\\bad{$,\u6c34\n1,2\n3,4\n")
    axes, _ = plot("'$a^$.csv'")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["$\\bad{$", "\u6c34"]


@pytest.mark.parametrize(
    "values", [np.full((2, 2), np.nan), np.eye(2, dtype=bool), [np.inf, 1, np.nan], np.ones((3, 1))]
)
def test_awkward_values(plot, values):
    np.save("a.npy", values)
    axes = plot("a.npy --select ::-1")
    assert len(axes) == np.squeeze(values).ndim


def test_parflow_inactive_cells(plot, data):
    axes, _ = plot("", data / "parflow/single/small_domain.out.satur.00004.pfb")
    assert axes.collections[0].get_clim()[0] > 0 and "78 of 10,000" in axes.get_title()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-o p.png", "name one of"),
        ("-v tas -o climate.nc", "extension must be one of png"),
        ("-v tas -o no/p.png", "there is no folder"),
        ("-v tas -o p.png --select 0,0,0", "single cell"),
        ("-v tas -o p.png --select x=0:0", "leaves no cells along 'x'"),
        ("-v tas -o p.png --select q=0", "climate.nc: there is no dimension 'q'"),
        ("-v tas -o p.png --cmap mud", "no colour map"),
        ("-v tas -o p.png --vmin 2 --vmax 1", "the smaller"),
    ],
)
def test_errors(cli, climate, line, message):
    assert message in cli(f"plot climate.nc {line}", status=2).err
    assert not Path("p.png").exists()


def test_without_matplotlib(cli, climate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install "slabio[plot]"' in cli("plot climate.nc -v tas -o p.png", status=2).err
