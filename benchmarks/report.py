"""The table and the chart."""

from benchmarks.harness import MIB

HEADER = (
    "| work | slabio | fastest peer | ratio | target | of the limit | peak MiB | note |\n"
    "|---|--:|---|--:|--:|--:|--:|---|"
)


def _missed(row):
    return row.ratio is not None and row.target is not None and row.ratio < row.target


def _times(ratio):
    return "" if ratio is None else f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def line(row):
    if row.seconds is None:
        speed = "" if row.ratio or row.counted else "skipped"
    elif row.nbytes:
        speed = f"{row.nbytes / MIB / row.seconds:,.0f} MiB/s"
    else:
        speed = f"{row.seconds:.3g} s" if row.seconds >= 1 else f"{row.seconds * 1000:.3g} ms"
    cells = [
        row.name,
        speed,
        row.peer,
        _times(row.ratio),
        _times(row.target) + (" **missed**" if _missed(row) else ""),
        "" if row.share is None else f"{row.share:.0%}",
        "" if row.peak is None else f"{row.peak / MIB:,.0f}",
        row.note,
    ]
    return "| " + " | ".join(cells) + " |"


def draw(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.ratio][::-1]
    figure = Figure(figsize=(10, 1.2 + 0.21 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    colours = ["#d1731f" if _missed(row) else "#2a6fb0" for row in rows]
    positions = range(len(rows))
    axes.barh(positions, [row.ratio - 1 for row in rows], left=1, color=colours)
    for at, row in enumerate(rows):
        end = 1.06 * max(row.ratio, row.target or 1, 1)
        axes.text(end, at, f"{_times(row.ratio)} {row.peer}", fontsize=7, va="center")
    aims = [(row.target, at) for at, row in enumerate(rows) if row.target]
    axes.scatter([x for x, _ in aims], [y for _, y in aims], marker="|", color="black", zorder=3)
    axes.set_yticks(positions, [row.name for row in rows], fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xscale="log",
        ylim=(-1, len(rows)),
        xlim=(0.4, 4 * max((row.ratio for row in rows), default=1)),
    )
    axes.set_xlabel("speed relative to the fastest peer (tick: target; orange: missed)")
    figure.savefig(path, dpi=110)
