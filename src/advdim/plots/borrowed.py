"""Drawing a report's figure on the caller's own axes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.errors import InputError

_lent: ContextVar[Sequence[Axes]] = ContextVar("lent", default=())
lent = _lent.get


@contextmanager
def lending(axes: Axes | Sequence[Axes]) -> Iterator[Figure]:
    """Inside, `style.panels` hands out these axes. It yields their figure."""
    given = list(np.ravel(np.array(axes, object)))
    if not given or not all(isinstance(one, Axes) for one in given):
        raise InputError(f"Expected ax as Matplotlib axes, or a list of them; got {type(axes).__name__}.")
    token = _lent.set(given)
    try:
        yield given[0].figure.figure
    finally:
        _lent.reset(token)


class _Panels:
    """Stands in for the figure, so that what all panels share stays off the rest of the caller's."""

    def __init__(self, axes: list[Axes]) -> None:
        self.axes = axes

    def legend(self, *entries: Any, **_placing: Any) -> None:
        labelled = (axes for axes in self.axes if axes.get_legend_handles_labels()[1])
        next(labelled, self.axes[0]).legend(*entries)

    def supxlabel(self, words: str, **_look: Any) -> None:
        for axes in self.axes:
            axes.set_xlabel(words)

    def supylabel(self, words: str, **_look: Any) -> None:
        self.axes[0].set_ylabel(words)

    def colorbar(self, image: Any, **look: Any) -> None:
        image.axes.figure.colorbar(image, **look)


def panels_in(given: Sequence[Axes], count: int, rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    """Axes for each panel, or one whose place in its grid is divided among them."""
    axes, place = list(given), given[0].get_subplotspec()
    if len(axes) == 1 < count and place:
        cells = place.subgridspec(rows, columns)
        axes[0].set_subplotspec(cells[0])
        axes += [axes[0].figure.add_subplot(cells[index]) for index in range(1, count)]
    if len(axes) != count:
        raise InputError(f"This figure has {count} panels, and {len(axes)} axes were given.")
    return cast(Figure, _Panels(axes)), axes
