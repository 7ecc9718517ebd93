"""Draws docs/performance.svg: the saved ratios to llama.cpp, with their spreads."""

import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.tables import DOCS, printed

SOURCES = {
    "against_llama_cpp": "135M",
    "against_llama_cpp_360m": "360M",
    "against_llama_server": "135M",
}


def read_ratios():
    """{work: {model: (median, least, most)}}, with default settings."""
    ratios = {}
    for name, model in SOURCES.items():
        header, *rows = printed(name)
        for row in rows:
            if " our " not in row[0]:
                ratio = row[header.index("Ratio")]
                spread = min(ratio.samples), max(ratio.samples)
                ratios.setdefault(row[0], {})[model] = ratio.median, *spread
    return ratios


def draw(ratios):
    models = list(dict.fromkeys(model for by_model in ratios.values() for model in by_model))
    figure = Figure(figsize=(7.5, 1.2 + 0.45 * len(ratios)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(models)
    for index, model in enumerate(models):
        shift = (index + 0.5) * height - 0.4
        bars = [(y + shift, *of[model]) for y, of in enumerate(ratios.values()) if model in of]
        ys, medians, least, most = zip(*bars, strict=True)
        axes.barh(ys, medians, height, label=model)
        axes.hlines(ys, least, most, color="dimgrey")
        for y, median, end in zip(ys, medians, most, strict=True):
            axes.text(end + 0.03, y, f"{median:.2f}", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Tokens a second, as a multiple of the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(models), frameon=False)
    return figure


def main():
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})  # small, and repeatable
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    draw(read_ratios()).savefig(DOCS / "performance.svg", metadata=metadata)


if __name__ == "__main__":
    main()
