"""Draws the ratios in a page's tables, with their spreads."""

import argparse
import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure


def _numbers(cell):
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", cell)]


def read_ratios(page):
    """{work: {model: (median, least, most)}}, from tables with Model and Ratio columns."""
    ratios = {}
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = (re.split(r"\s*\|\s*", line)[1:-1] for line in table.splitlines())
        for row in rows if {"Model", "Ratio"} <= set(header) else ():
            cells = dict(zip(header, row, strict=True))
            ratio = _numbers(cells["Ratio"])
            ratios.setdefault(row[0], {})[cells["Model"]] = ratio[0], min(ratio), max(ratio)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="Markdown; the chart goes beside it as SVG")
    page = parser.parse_args().page
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})  # small, and repeatable
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    draw(read_ratios(page.read_text())).savefig(page.with_suffix(".svg"), metadata=metadata)


if __name__ == "__main__":
    main()
