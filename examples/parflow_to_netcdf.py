"""A whole ParFlow run as one CF netCDF file, with layer means and subsurface storage.

    mpiexec -n 4 python examples/parflow_to_netcdf.py LW.out.pfmetadata LW.nc \\
        --time-units "hours since 2020-10-01"

The fields are streamed into the file. For the sums the ranks share out the steps, and each holds
one step at a time, so a long run needs no more memory than a short one.
"""

import argparse

import numpy as np

import slabio


def summarise(run):
    """Each layer's mean pressure and saturation, and the water stored, for every step."""
    active = run["mask"][...] > 0
    porosity, specific_storage = run["porosity"][...], run["specific_storage"][...]
    dx, dy, _ = run["pressure"].attrs["spacing"]
    dz = run["dz"][...]
    volume = dx * dy * (dz[:, None, None] if dz.ndim == 1 else dz)
    cells = active.sum(axis=(1, 2))

    steps = slabio.distribute(np.arange(run["pressure"].shape[0])).local
    means = {name: np.full((len(steps), len(cells)), np.nan) for name in ("pressure", "saturation")}
    storage = np.empty(len(steps))
    for row, step in enumerate(steps):
        now = {name: run[name][step] for name in means}
        for name, values in now.items():
            total = values.sum(axis=(1, 2), where=active)
            np.divide(total, cells, out=means[name][row], where=cells > 0)
        # Water fills the pores, and below the water table it is compressed too.
        content = now["saturation"] * (porosity + specific_storage * now["pressure"].clip(min=0))
        storage[row] = (content * volume).sum(where=active)

    def over_time(block, long_name, units):
        attrs = {"long_name": long_name, "units": units}
        return slabio.from_local(block, dims=("time", "z")[: block.ndim], attrs=attrs)

    return {
        "mean_pressure": over_time(means["pressure"], "mean pressure of active cells", "m"),
        "mean_saturation": over_time(means["saturation"], "mean saturation of active cells", "1"),
        "subsurface_storage": over_time(storage, "water stored in the ground", "m3"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the run's RUN.out.pfmetadata")
    parser.add_argument("target", help="the netCDF file to write or replace")
    parser.add_argument("--time-units", help='such as "hours since 2020-10-01"')
    parser.add_argument("--memory", default="256MiB", help="for the conversion, on each rank")
    arguments = parser.parse_args()

    with slabio.open(arguments.run) as run:
        summary = summarise(run)
    slabio.convert(
        arguments.run,
        arguments.target,
        mode="w",
        time_units=arguments.time_units,
        compression="gzip",
        memory=arguments.memory,
    )
    slabio.save(summary, arguments.target, mode="a")

    storage = summary["subsurface_storage"].gather(root=0)
    if slabio.world().rank == 0:
        print(f"{arguments.target}: {len(storage)} steps")
        print(f"subsurface storage: {storage[0]:.6e} m3 at first, {storage[-1]:.6e} m3 at last")


if __name__ == "__main__":
    main()
