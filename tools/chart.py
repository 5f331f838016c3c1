"""Draws docs/speed.svg from the table of headline figures in the README."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
GREY = "#808890"  # It can be read on a light page and on a dark one.


def main() -> None:
    section = (ROOT / "README.md").read_text().partition("## Speed")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.+?) \| (.+?) \| ([\d.]+)\u00d7", section, re.MULTILINE)
    colours = ("text.color", "xtick.color", "ytick.color", "axes.edgecolor", "axes.labelcolor")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hearth", "font.size": 9})
    plt.style.use(dict.fromkeys(colours, GREY))
    figure, axes = plt.subplots(figsize=(8, 0.55 * len(rows) + 0.5), layout="constrained")
    labels = [f"{work}\nagainst {peer}".replace("`", "") for work, peer, _ in rows]
    bars = axes.barh(labels, [float(row[2]) for row in rows], 0.6, color="#d9601a")
    axes.bar_label(bars, [f"{row[2]}\u00d7" for row in rows], padding=4)
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Times as fast as the peer, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(
        ROOT / "docs" / "speed.svg", transparent=True, metadata={"Date": None, "Creator": None}
    )


if __name__ == "__main__":
    main()
