"""Draws `docs/benchmarks.svg` from the README's table of speeds. Needs no GPU."""

import pathlib
import re

import matplotlib.pyplot as plt

ROOT = pathlib.Path(__file__).parents[1]
_ROW = re.compile(r"^\| ([^|]+) \| ([\d.,]+) \| ([\d.,]+) ([^|]+) \|$", re.MULTILINE)


def table():
    """For each row: the work, our time, the peer's time, and the peer."""
    return _ROW.findall((ROOT / "README.md").read_text("utf-8"))


def main():
    rows = table()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxdsa"}
    figure, axes = plt.subplots(figsize=(10, 0.36 * len(rows) + 0.8), layout="constrained")
    for work, ours, theirs, peer in rows:
        ratio = float(ours.replace(",", "")) / float(theirs.replace(",", ""))
        (bar,) = axes.barh(work, ratio, color="tab:blue" if ratio <= 1 else "tab:orange")
        label = f"{ours} ms, {peer} {theirs}"
        axes.text(0.02, bar.get_center()[1], label, color="white", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("jaxdsa's time over the peer's, on an H200. Shorter is faster.")
    figure.savefig(ROOT / "docs/benchmarks.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
