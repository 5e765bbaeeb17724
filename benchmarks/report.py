"""The table and the chart."""

import statistics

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


def against_peers(rows):
    """Return the ratios of those rows whose peer is another library or tool."""
    own = ("the same", "the fastest in each", "slabio", "one bulk", "without it")
    return [row.ratio for row in rows if row.ratio and not row.peer.startswith(own)]


def summary(rows):
    if not (ratios := against_peers(rows)):
        return ""
    return (
        f"Of the {len(ratios)} rows with a peer, {sum(ratio < 1 for ratio in ratios)} are lost. "
        f"Their geometric mean is {_times(statistics.geometric_mean(ratios))}, and their median "
        f"{_times(statistics.median(ratios))}."
    )


def draw(modules, path):
    """Draw a dot for each row with a peer. `modules` has the rows by the name of their module."""
    from matplotlib.figure import Figure

    found = {name: ratios for name, rows in modules.items() if (ratios := against_peers(rows))}
    figure = Figure(figsize=(9, 1.2 + 0.26 * len(found)), layout="constrained")
    axes = figure.add_subplot()
    for at, ratios in enumerate(found.values()):
        colours = ["#d1731f" if ratio < 1 else "#2a6fb0" for ratio in ratios]
        axes.scatter(ratios, [at] * len(ratios), s=22, c=colours, alpha=0.7, linewidths=0)
    axes.set_yticks(range(len(found)), list(found))
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.grid(axis="y", linewidth=0.3)
    axes.set(xscale="log", xlabel="speed relative to the fastest peer (orange: slabio is slower)")
    axes.xaxis.set_major_formatter(lambda ratio, _: _times(ratio))
    figure.savefig(path, dpi=110)
