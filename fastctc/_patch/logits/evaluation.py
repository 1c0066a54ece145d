"""An evaluation that reduces each batch's logits, usually by `argmax`, before it keeps them."""

import contextlib
import weakref
from collections.abc import Iterator

from fastctc._patch.logits.projection import Projection
from fastctc._patch.swap.sharing import sharing


class Evaluation:
    """No weight changes while it lasts, so logits may stay without values even when detached."""

    def __init__(self) -> None:
        self.needs_values = False  # if they were needed once, putting them off is a waste
        self.projections: weakref.WeakSet[Projection] = weakref.WeakSet()

    def add(self, projection: Projection) -> None:
        self.projections.add(projection)
        projection.may_be_detached = projection.has_plain_rows()
        projection.on_compute = self._note_values

    def _note_values(self) -> None:
        self.needs_values = True


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Logits that somebody has kept get their values at the end."""
    evaluation = Evaluation()
    with sharing([Evaluation], evaluation):
        yield
    for projection in list(evaluation.projections):
        projection.may_be_detached = False
        projection.give_values()
