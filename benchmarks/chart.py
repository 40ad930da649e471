"""The blocks' speed as a bar chart."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.tables import Results, get_best_comfy_ms

_COLORS = {
    "baseline": "#9aa0a6",
    "ours, dense": "#8ab4f8",
    "comfy-kitchen, sparse": "#f2b04e",
    "ours, sparse": "#1a56c4",
}


def plot_block_speedups(results: Results, path: Path) -> None:
    blocks = sorted((block for block in results["blocks"] if block["case"].startswith("t2va")), key=lambda b: b["rows"])
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    groups = [(ms["baseline"], ms["dense"], get_best_comfy_ms(ms), ms["sparse"]) for ms in (b["ms"] for b in blocks)]
    for series, (label, color) in enumerate(_COLORS.items()):
        if all(group[series] for group in groups):
            positions = [index + 0.21 * (series - 1.5) for index in range(len(groups))]
            bars = axes.bar(positions, [group[0] / group[series] for group in groups], 0.2, label=label, color=color)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(blocks)), [f"{block['rows']:,} tokens" for block in blocks])
    axes.set(ylabel="speed-up over the baseline", title=f"One transformer block on {results['hardware']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=2, fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
