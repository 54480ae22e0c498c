"""Draws the two runs over each other."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from codemods.verify.records import CannotRun, Step
from codemods.verify.verdict import Result

_PANELS: dict[str, Callable[[Step], float | None]] = {
    "loss": lambda step: (
        statistics.mean(each.loss for each in step.passes) if step.passes else None
    ),
    "gradient norm": lambda step: step.update.gradients.norm if step.update else None,
    "update norm": lambda step: step.update.changes.norm if step.update else None,
    "loss scale": lambda step: step.passes[0].scale if step.passes else None,
}
_STYLES: dict[str, dict[str, Any]] = {
    "before": {"color": "#9db8d9", "linewidth": 5, "marker": "o", "markersize": 5},
    "after": {"color": "#b3410f", "linewidth": 1.2, "marker": "o", "markersize": 2.5},
}


def new_figure(path: Path) -> Any:
    """Called before the runs, so that none is made for a plot that cannot be saved."""
    try:
        figure = importlib.import_module("matplotlib.figure").Figure((9, 5), layout="constrained")
    except ImportError:
        raise CannotRun('--plot needs matplotlib: pip install "amp-shim[plot]"') from None
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise CannotRun(f"--plot needs a file name that ends in .png, .svg or .pdf, not {path}.")
    if not path.parent.is_dir():
        raise CannotRun(f"--plot names a file in {path.parent}, which is not a folder.")
    return figure


def draw(figure: Any, result: Result, path: Path) -> None:
    panels = figure.subplots(2, 2, sharex=True).flatten()
    for axes, (title, value_of) in zip(panels, _PANELS.items(), strict=True):
        for label, style in _STYLES.items():
            values = enumerate(map(value_of, result.runs[label].steps), start=1)
            points = {number: value for number, value in values if value is not None}
            axes.plot(list(points), list(points.values()), label=label, **style)
        if result.difference:
            axes.axvline(result.difference.step, color="black", linestyle=":")
        axes.set_title(title, loc="left", fontsize="medium")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_ylim(0, 1.1 * panels[-1].get_ylim()[1])
    panels[0].legend(frameon=False)
    figure.supxlabel("optimizer step", fontsize="medium")
    figure.suptitle(f"amp-migrate verify: {result.verdict}")
    figure.savefig(path)
