"""The README's chart."""

from pathlib import Path

# Table, column, and what the axis says.
_PANELS = [
    ("Whisper base, long", "seconds", "seconds, whole process (less is better)"),
    ("RWKV-7 0.4B", "decode", "tokens/s decoded (more is better)"),
]


def draw(results: dict, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = [panel for panel in _PANELS if panel[0] in results]
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for index, (title, column, label) in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), index + 1, title=title, xlabel=label)
        rows = results[title]
        colours = ["#d9480f" if name.startswith("runner") else "#adb5bd" for name in rows]
        bars = axes.barh(list(rows), [row[column] for row in rows.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
