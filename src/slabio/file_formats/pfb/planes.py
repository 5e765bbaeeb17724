"""Files whose z-planes are something else: the variables of CLM, or the steps of a forcing."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from slabio.engine.source import MemorySource, Source, View
from slabio.geometry.grid import Grid, regular_edges
from slabio.geometry.index import Array, Indices, compose, whole
from slabio.schema import Attrs, Schema
from slabio.structs import dataclass, replace

INACTIVE = np.float64(-3.4028234663852886e38)
"""ParFlow's marker for a cell outside the domain."""
CLM_INACTIVE = np.float64(-9999)
"""The same marker in the output of CLM, ParFlow's land surface model."""
STEP_NUMBER = "step number"
"""The ``long_name`` of a coordinate that counts files or forcing steps."""
CLM_PLANES = {
    "eflx_lh_tot": ("latent heat flux", "W m-2"),
    "eflx_lwrad_out": ("outgoing longwave radiation", "W m-2"),
    "eflx_sh_tot": ("sensible heat flux", "W m-2"),
    "eflx_soil_grnd": ("ground heat flux", "W m-2"),
    "qflx_evap_tot": ("total evapotranspiration", "mm s-1"),
    "qflx_evap_grnd": ("ground evaporation without sublimation", "mm s-1"),
    "qflx_evap_soi": ("ground evaporation", "mm s-1"),
    "qflx_evap_veg": ("evaporation and transpiration from leaves", "mm s-1"),
    "qflx_tran_veg": ("transpiration", "mm s-1"),
    "qflx_infl": ("infiltration", "mm s-1"),
    "swe_out": ("snow water equivalent", "mm"),
    "t_grnd": ("ground temperature", "K"),
    "qflx_qirr": ("irrigation at the surface", "mm s-1"),
}
"""In the order of the planes. All further planes are soil temperatures."""
CLM_VARIABLES = CLM_PLANES | {"t_soil": ("soil temperature, deepest layer first", "K")}
FORCINGS = {
    "DSWR": ("downward shortwave radiation", "W m-2"),
    "DLWR": ("downward longwave radiation", "W m-2"),
    "APCP": ("precipitation", "mm s-1"),
    "Temp": ("air temperature", "K"),
    "UGRD": ("eastward wind", "m s-1"),
    "VGRD": ("northward wind", "m s-1"),
    "Press": ("air pressure", "Pa"),
    "SPFH": ("specific humidity", "kg kg-1"),
}


@dataclass(eq=False)
class Planes(View):
    """Some z-planes of a stored block. Its axes end in (y, x), or in (planes, y, x).

    Any axes before those have length one.
    """

    schema: Schema
    base: Source
    planes: range

    def read(self, indices: Indices, out: Array) -> None:
        is_one = len(self.planes) == 1
        out = out[(0,) * (out.ndim - 2)][None] if is_one else out[(0,) * (out.ndim - 3)]
        self.base.read(self.base_indices(indices), out)

    def base_indices(self, indices: Indices) -> Indices:
        planes = self.planes if len(self.planes) == 1 else compose(self.planes, indices[-3])
        return (planes, *indices[-2:])

    def grain(self) -> Grid:
        shape = self.schema.shape
        stored = self.base.grain().within((self.planes, *whole(shape[-2:])))
        return Grid(shape, (regular_edges(1, 1), *stored.edges)[-len(shape) :])


def marker_of(path: str) -> np.float64:
    """Return the value that marks inactive cells in a file. Its name tells whether CLM wrote it."""
    name = os.path.basename(path)
    is_clm = name.lower().endswith(".c.pfb") or not CLM_VARIABLES.keys().isdisjoint(name.split("."))
    return CLM_INACTIVE if is_clm else INACTIVE


def clm_planes(name: str, count: int) -> range:
    """Where a variable lies among the `count` planes of a CLM file."""
    first = list(CLM_VARIABLES).index(name)
    return range(first, first + 1 if name in CLM_PLANES else count)


def clm_attrs(name: str) -> Attrs:
    long_name, units = CLM_VARIABLES[name]
    return {"long_name": long_name, "units": units, "_FillValue": CLM_INACTIVE}


def clm_variables(block: Source) -> dict[str, Source]:
    stored = block.schema
    variables: dict[str, Source] = {}
    for name in CLM_VARIABLES:
        planes = clm_planes(name, stored.shape[0])
        dims = ("soil_layer", "y", "x")[name in CLM_PLANES :]
        shape = (len(planes), *stored.shape[1:])[-len(dims) :]
        schema = Schema(shape, stored.dtype, dims, {**clm_attrs(name), **stored.attrs}, ("y", "x"))
        variables[name] = Planes(schema, block, planes)
    return variables


def forcing_attrs(name: str) -> Attrs:
    return dict(zip(("long_name", "units"), FORCINGS.get(name, ()), strict=False))


def forcing_variable(block: Source, name: str) -> Source:
    stored, dims = block.schema, ("time", "y", "x")
    schema = replace(stored, dims=dims, attrs={**forcing_attrs(name), **stored.attrs}, coords=dims)
    return Planes(schema, block, range(stored.shape[0]))


def step_numbers(dim: str, steps: Sequence[int]) -> Source:
    numbers = np.array(steps, np.int64)
    schema = Schema(numbers.shape, numbers.dtype, (dim,), {"long_name": STEP_NUMBER})
    return MemorySource(schema, numbers)
