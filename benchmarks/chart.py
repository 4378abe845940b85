"""Draws docs/performance.png from the table of jitted steps in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
SECONDS = {"s": 1, "ms": 1e-3, "µs": 1e-6}
COLOURS = ("#0b6e99", "#b8b8b8", "#e0a458", "#8f7fb8")


def jit_table():
    lines = (DOCS / "performance.md").read_text().splitlines()
    start = next(i for i, line in enumerate(lines) if "| torch.compile |" in line)
    header, _, *rows = lines[start : lines.index("", start)]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows)]


def seconds(cell):
    number, unit = cell.split()
    return float(number) * SECONDS[unit]


def main():
    header, *rows = jit_table()
    counts = list(dict.fromkeys(row[1] for row in rows))
    figure, panels = plt.subplots(
        1, len(counts), figsize=(10, 4), sharey=True, layout="constrained"
    )
    for panel, count in zip(panels, counts, strict=True):
        mine = [row for row in rows if row[1] == count]
        times = np.array([[seconds(cell) for cell in row[2:6]] for row in mine])
        for i, (name, colour) in enumerate(zip(header[2:6], COLOURS, strict=True)):
            places = np.arange(len(mine)) + (i - 1.5) * 0.2
            panel.barh(places, times[:, 0] / times[:, i], 0.19, label=name, color=colour)
        panel.set_yticks(range(len(mine)), [row[0] for row in mine])
        panel.set(title=f"Threads: {count}", xlabel="Speed, with shaped.jit as 1")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(DOCS / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
