"""Draws `docs/benchmarks.svg` from the first table of `docs/benchmarks.md`. Needs no GPU."""

import pathlib
import re

import matplotlib.pyplot as plt

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "benchmarks.md"
_ROW = re.compile(r"^\| ([^|]+) \| ([\d.]+) \| ([\d.]+) \| ([^|,]+)[^|]* \|$", re.MULTILINE)


def main():
    rows = _ROW.findall(PAGE.read_text("utf-8").split("\n## ")[0])
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxdsa"}
    figure, axes = plt.subplots(figsize=(9, 0.36 * len(rows) + 0.8), layout="constrained")
    ratios = [float(ours) / float(theirs) for _, ours, theirs, _ in rows]
    colors = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
    bars = axes.barh([row[0] for row in rows], ratios, color=colors)
    labels = [f"{ours} against {peer}'s {theirs} ms" for _, ours, theirs, peer in rows]
    for bar, label in zip(bars, labels, strict=True):
        axes.text(0.02, bar.get_center()[1], label, color="white", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("jaxdsa's time over the peer's, on one H100. Shorter is faster.")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
