"""The table and the chart."""

from benchmarks.harness import MIB

HEADER = (
    "| work | slabio | fastest peer | ratio | of the limit | peak MiB | note |\n"
    "|---|--:|---|--:|--:|--:|---|"
)


def _times(ratio):
    return "" if ratio is None else f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def line(row):
    if row.seconds is None:
        speed = "" if row.ratio or row.counted else "skipped"
    elif row.nbytes and row.nbytes / row.seconds >= 10 * MIB:
        speed = f"{row.nbytes / MIB / row.seconds:,.0f} MiB/s"
    else:
        speed = f"{row.seconds:.3g} s" if row.seconds >= 1 else f"{row.seconds * 1000:.3g} ms"
    cells = [
        row.name,
        speed,
        row.peer,
        _times(row.ratio),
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
    colours = ["#d1731f" if row.ratio < 1 else "#2a6fb0" for row in rows]
    positions = range(len(rows))
    axes.barh(positions, [row.ratio - 1 for row in rows], left=1, color=colours)
    for at, row in enumerate(rows):
        end = 1.06 * max(row.ratio, 1)
        axes.text(end, at, f"{_times(row.ratio)} {row.peer}", fontsize=7, va="center")
    axes.set_yticks(positions, [row.name for row in rows], fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    ratios = [1, *(row.ratio for row in rows)]
    axes.set(xscale="log", ylim=(-1, len(rows)), xlim=(min(ratios) / 2, 4 * max(ratios)))
    axes.set_xlabel("speed relative to the fastest peer (orange: slabio is slower)")
    figure.savefig(path, dpi=110)
