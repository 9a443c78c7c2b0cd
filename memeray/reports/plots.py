"""Plots as SVG pictures that a page can hold."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memeray.reports.render import data_uri

_STYLE: Any = {"font.size": 10, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
GUIDE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1}
"""For lines of reference."""


class Plots(dict[str, str]):
    """Data URIs by title."""

    @contextmanager
    def axes(self, title: str, x_label: str, y_label: str, **options: Any) -> Iterator[Axes]:
        with rc_context(_STYLE):
            figure = Figure(figsize=(4.4, 3.8), layout="constrained")
            axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, **options)
            yield axes
            if axes.get_legend_handles_labels()[0]:
                figure.legend(loc="outside lower center", ncols=3, columnspacing=1, handlelength=1.4, fontsize=9)
            picture = io.BytesIO()
            figure.savefig(picture, format="svg", metadata={"Date": None})
        self[title] = data_uri(picture.getvalue(), "image/svg+xml")

    def unit_square(self, title: str, x_label: str, y_label: str) -> AbstractContextManager[Axes]:
        return self.axes(title, x_label, y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
