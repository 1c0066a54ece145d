"""The weights of a batch's labels, and where a model has moved those labels to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._patch.libraries.transformers.weights.watched import plain

TOKEN_WEIGHT = "token_weight"
SAMPLE_WEIGHT = "sample_weight"
COLUMNS = (TOKEN_WEIGHT, SAMPLE_WEIGHT)
IGNORED = -100  # the label that transformers' trainers and collators leave out


class Places(NamedTuple):
    """Says of each label that a model has now, which of the given labels it is."""

    origins: Tensor  # indices into the flattened labels. Added padding is one past the last.
    width: int  # of the given labels
    settled_shift: Tensor | None = None  # once a mask has picked labels, `origins` cannot tell it

    @staticmethod
    def of(labels: Tensor) -> "Places":
        origins = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
        return Places(origins, labels.shape[-1] if labels.dim() else 1)

    def shift(self) -> Tensor:
        """How many labels the model has cut from the start of each row."""
        if self.settled_shift is not None:
            return self.settled_shift
        return self.origins.flatten()[:1].sum() % max(self.width, 1)

    def shifted(self) -> "Places":
        """For labels that have lost their first column, and gained an ignored one at the end."""
        return Places(F.pad(self.origins[..., 1:], (0, 1)), self.width, self.shift() + 1)


class Weights(NamedTuple):
    """What the two columns say. At least one of them is given."""

    token: Tensor | None
    sample: Tensor | None

    @property
    def name(self) -> str:
        return SAMPLE_WEIGHT if self.token is None else TOKEN_WEIGHT

    def why_unfit(self, labels: object) -> str | None:
        shape = tuple(getattr(labels, "shape", ()))
        if self.token is not None and _shape_of(self.token) != shape:
            return (
                f"{TOKEN_WEIGHT} must have the labels' shape {shape}, not {_shape_of(self.token)} "
                "(prompt tuning puts its virtual tokens before the labels, so pad it likewise)"
            )
        if self.sample is not None and _shape_of(self.sample) != shape[:1]:
            return (
                f"{SAMPLE_WEIGHT} must have one value for each row of labels, which is shape "
                f"{shape[:1]}, not {_shape_of(self.sample)}"
            )
        return None

    def plain(self) -> "Weights":
        return Weights(plain(self.token), plain(self.sample))

    def check(self, labels: object) -> None:
        if problem := self.why_unfit(labels):
            raise ValueError(problem)

    def of_labels(self, shape: torch.Size) -> Tensor:
        """One weight for each label. A row's labels take the row's weight."""
        if self.sample is None:
            assert self.token is not None
            return self.token
        ones = [1] * (len(shape) - 1)
        of_rows = self.sample.reshape(-1, *ones).expand(shape)
        return of_rows if self.token is None else self.token * of_rows.to(self.token.device)

    def at(self, places: Places, shape: torch.Size) -> Tensor:
        """The weights of the labels that a model has now, which it was given in this `shape`."""
        flat = self.of_labels(shape).flatten()
        with_padding = F.pad(flat, (0, 1), value=1)  # which the model may fill with labels
        return with_padding.take(places.origins.to(flat.device))


def _shape_of(weight: object) -> tuple[int, ...] | str:
    return tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__


def weights_in(values: Mapping[str, Any]) -> Weights | None:
    token = values.get(TOKEN_WEIGHT)
    sample = values.get(SAMPLE_WEIGHT)
    return None if token is None and sample is None else Weights(token, sample)


def refusal(column: str, reason: str) -> ValueError:
    return ValueError(f"{column} cannot be applied, since {reason}")
