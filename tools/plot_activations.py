"""Draws docs/activations.png from the ops themselves: python -m tools.plot_activations"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import shaped

TARGET = Path(__file__).parent.parent / "docs/activations.png"
VALUE, SLOPE, MUTED = "#1f5fa8", "#d9730d", "#8a8a8a"

ROWS = [
    "relu relu6 squared_relu leaky_relu prelu elu selu thresholded_relu",
    "accurate_gelu fast_gelu quick_gelu silu mish hard_swish softplus logsigmoid",
    "sigmoid hard_sigmoid tanh softsign erf tanh_shrink softshrink hard_shrink",
    "exp expm1 ln log1p sqrt rsqrt square reciprocal",
    "sin cos tan asin acos atan abs sign",
    "ceil floor round",
]
ARGUMENTS = {"leaky_relu": (0.05,), "prelu": (0.25,)}
REACH = {"relu6": 8, "asin": 1.25, "acos": 1.25, "softshrink": 2, "hard_shrink": 2}
HEIGHT = 4.5


def without_jumps(y: Any) -> Any:
    """`y` with a gap wherever it jumps, so that no line bridges a step or a pole."""
    steps = abs(np.diff(y, prepend=y[0]))
    return np.where(steps > 0.02 + 3 * np.minimum(np.roll(steps, 2), np.roll(steps, -2)), np.nan, y)


def draw(axes: Any, name: str) -> None:
    """One op's panel."""
    reach, args = REACH.get(name, 4), ARGUMENTS.get(name, ())
    points = np.linspace(-reach, reach, 1200)
    x = shaped.Cpu(native=False).tensor(points).trace()
    y = getattr(x, name)(*args)
    value = y.numpy()
    slope = np.where(np.isnan(value), np.nan, y.sum().backward()[x].numpy())
    axes.axhline(0, color=MUTED, linewidth=0.4)
    axes.axvline(0, color=MUTED, linewidth=0.4)
    axes.plot(points, without_jumps(value), color=VALUE, linewidth=1.8, label="value")
    axes.plot(points, without_jumps(slope), color=SLOPE, linewidth=1.2, label="derivative")
    height = max(HEIGHT, reach)
    low, high = np.clip([np.nanmin([value, slope]), np.nanmax([value, slope])], -height, height)
    margin = (high - low) / 12
    axes.set(xlim=(-reach, reach), ylim=(low - margin, high + margin))
    axes.set_title(name + "".join(f"({arg})" for arg in args), fontsize=11)
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=8, length=0, colors="#555555")
    axes.spines[:].set_visible(False)


def main() -> None:
    """Write the picture."""
    figure = Figure(figsize=(14, 9.5), layout="constrained")
    grid = figure.add_gridspec(len(ROWS), len(ROWS[0].split()))
    for row, names in enumerate(ROWS):
        for column, name in enumerate(names.split()):
            draw(figure.add_subplot(grid[row, column]), name)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="center", bbox_to_anchor=(0.5, 0.08), frameon=False, fontsize=13)
    figure.savefig(TARGET, dpi=100)


if __name__ == "__main__":
    main()
