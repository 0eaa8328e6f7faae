"""A scatter plot of the sweep's speedups, by operator."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.sweep.interfaces import INTERFACES


def draw_chart(records, path):
    names = list(dict.fromkeys(record["operator"] for record in records if record["ratio"]))
    figure = Figure(figsize=(9, 1.2 + 0.26 * len(names)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, interface in enumerate([*INTERFACES, "command"]):
        selected = [record for record in records if record["interface"] == interface and record["ratio"]]
        rows = [names.index(record["operator"]) + 0.18 * (index % 4 - 1.5) for record in selected]
        axes.scatter([record["ratio"] for record in selected], rows, 12, label=interface, alpha=0.7, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="The fastest peer's time over ours", ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), names)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}×"))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path)
