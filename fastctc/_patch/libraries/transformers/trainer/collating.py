"""Lays each row's weights out as the collator has laid out its labels."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._patch.libraries.transformers.inspection import is_librarys
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    IGNORED,
    SAMPLE_WEIGHT,
    TOKEN_WEIGHT,
    refusal,
)
from fastctc._pickles import PickledByKey

Batch: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = Sequence[Mapping[str, Any]]


class Layout(NamedTuple):
    """How a collator has made one tensor of the rows' tokens."""

    lengths: list[int]
    joined: bool
    pads_left: bool
    width: int

    def arrange(self, rows: list[Tensor], filler: int) -> Tensor:
        if self.joined:
            rows = [torch.cat(rows)]
        padded = []
        for row in rows:
            gap = self.width - len(row)
            padded.append(F.pad(row, (gap, 0) if self.pads_left else (0, gap), value=filler))
        return torch.stack(padded)


@dataclass
class WeightCollator(PickledByKey):
    """Wraps a trainer's collator, whose attributes it shows."""

    collator: Callable[[Any], Any]
    cut: slice  # what a trainer has done to the rows' labels, but not to their weights
    users: set[str]  # the columns that a user's own code may take, in whatever shape
    why_not: str | None  # why fastctc cannot apply any
    training: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("collator"), name)

    def __call__(self, rows: Any) -> Any:
        columns = [name for name in COLUMNS if any(_has(row, name) for row in rows)]
        if not columns:
            return self.collator(rows)
        for name in columns:
            if self.why_not and name not in self.users:
                raise refusal(name, f"{self.why_not}: remove or rename the column")
        batch = self._collate(rows, columns)
        if not isinstance(batch, Mapping):
            return batch
        if isinstance(batch.get("labels"), Tensor):
            self._add_weights(rows, columns, batch)
            return batch
        missing = [name for name in columns if batch.get(name) is None]
        if missing and self.training:
            raise refusal(missing[0], "the collator returns no labels for it to follow")
        return batch

    def _collate(self, rows: Rows, columns: list[str]) -> Any:
        if self.users.intersection(columns) or not is_librarys(self.collator):
            # It may know the columns, or hand ragged rows to a stock collator, which raises.
            with contextlib.suppress(ValueError, RuntimeError):
                return self.collator([dict(row) for row in rows])
        others = [{name: row[name] for name in row if name not in columns} for row in rows]
        return self.collator(others)

    def _add_weights(self, rows: Rows, columns: list[str], batch: Any) -> None:
        if TOKEN_WEIGHT in columns:
            batch[TOKEN_WEIGHT] = self._token_weights(rows, batch)
        if SAMPLE_WEIGHT in columns and not self._is_given(batch, SAMPLE_WEIGHT):
            self._add_sample_weights(rows, batch)

    def _add_sample_weights(self, rows: Rows, batch: Any) -> None:
        values = _values(rows, SAMPLE_WEIGHT)
        if any(value.numel() != 1 for value in values):
            raise ValueError(f"{SAMPLE_WEIGHT} must be one number for each row")
        by_row = torch.stack([value.reshape(()) for value in values])
        if len(batch["labels"]) == len(rows):
            if not is_librarys(self.collator):
                self._layout(SAMPLE_WEIGHT, rows, batch)  # raises if it has sorted the rows
            batch[SAMPLE_WEIGHT] = by_row
        elif SAMPLE_WEIGHT in self.users and self.why_not:
            batch[SAMPLE_WEIGHT] = by_row
        else:  # the rows are joined, so only their tokens can have weights
            layout = self._layout(SAMPLE_WEIGHT, rows, batch)
            by_token = list(map(Tensor.expand, by_row, layout.lengths))
            weights = _along_target(layout.arrange(by_token, 0), SAMPLE_WEIGHT, rows, batch)
            batch.pop(SAMPLE_WEIGHT, None)
            batch[TOKEN_WEIGHT] = weights * batch.get(TOKEN_WEIGHT, 1)

    def _is_given(self, batch: Batch, name: str) -> bool:
        """Whether the collator has returned this column, in a shape that will do."""
        if batch.get(name) is None:
            return False
        labels = batch["labels"]
        wanted = labels.shape if name == TOKEN_WEIGHT else labels.shape[:1]
        return name in self.users or getattr(batch[name], "shape", None) == wanted

    def _token_weights(self, rows: Rows, batch: Batch) -> Any:
        if not self._is_given(batch, TOKEN_WEIGHT):
            return _along_target(self._along_labels(rows, batch), TOKEN_WEIGHT, rows, batch)
        given = batch[TOKEN_WEIGHT]
        if batch.get("shift_labels") is None or not isinstance(given, Tensor):
            return given
        try:
            ours = self._along_labels(rows, batch)
        except ValueError:
            return given
        # A collator that has only padded the weights has not shifted them.
        counts = batch["labels"] != IGNORED
        only_padded = given.shape == ours.shape and torch.equal(given[counts].float(), ours[counts])
        return _along_target(ours, TOKEN_WEIGHT, rows, batch) if only_padded else given

    def _along_labels(self, rows: Rows, batch: Batch) -> Tensor:
        weights = [each[self.cut] if each.dim() else each for each in _values(rows, TOKEN_WEIGHT)]
        layout = self._layout(TOKEN_WEIGHT, rows, batch)
        for weight, length in zip(weights, layout.lengths, strict=True):
            if weight.shape != (length,):
                raise ValueError(
                    f"{TOKEN_WEIGHT} needs one value for each token, but a row has shape "
                    f"{tuple(weight.shape)} for {length} tokens"
                )
        return layout.arrange(weights, 0)

    def _layout(self, column: str, rows: Rows, batch: Batch) -> Layout:
        """A layout is taken only if it puts the rows' own tokens where the batch has its labels."""
        labels = batch["labels"]
        fillers = [getattr(self, name, IGNORED) for name in ("label_pad_token_id", "separator_id")]
        counts = ~torch.isin(labels, torch.tensor([IGNORED, *fillers]))
        for source in ("labels", "label", "input_ids"):
            if source not in rows[0]:
                continue
            tokens = [torch.as_tensor(row[source], dtype=torch.int64) for row in rows]
            if any(each.dim() != 1 for each in tokens):
                continue
            for layout in self._layouts(batch, [len(each) for each in tokens]):
                arranged = layout.arrange(tokens, IGNORED)
                # A CTC model's labels may be padded with its blank.
                compared = counts & (arranged != IGNORED) if column == SAMPLE_WEIGHT else counts
                if torch.equal(arranged[compared], labels[compared]):
                    return layout
        raise ValueError(
            f"the collator does more than pad or join the rows' labels or input_ids, so {column} "
            "cannot follow them: let the collator return it"
        )

    def _layouts(self, batch: Batch, lengths: list[int]) -> Iterator[Layout]:
        """The likelier side comes first, since masked labels may fit both."""
        labels = batch["labels"]
        if labels.dim() != 2 or len(labels) not in (1, len(lengths)):
            return
        joined = len(labels) != len(lengths)
        is_left_likelier = self._seems_to_pad_left(batch)
        for pads_left in (is_left_likelier, not is_left_likelier):
            yield Layout(lengths, joined, pads_left, labels.shape[1])

    def _seems_to_pad_left(self, batch: Batch) -> bool:
        side = getattr(getattr(self, "tokenizer", None), "padding_side", None)
        if side:
            return bool(side == "left")
        mask = batch.get("attention_mask")
        return isinstance(mask, Tensor) and not mask[..., 0].all()


def _has(row: object, column: str) -> bool:
    return isinstance(row, Mapping) and column in row


def _values(rows: Rows, column: str) -> list[Tensor]:
    if any(row.get(column) is None for row in rows):
        raise ValueError(f"{column} must be in every row or in none")
    return [torch.as_tensor(row[column], dtype=torch.float32) for row in rows]


def _along_target(weights: Tensor, column: str, rows: Rows, batch: Batch) -> Tensor:
    """A model takes its loss on `shift_labels` if there are any, so each label's weight moves."""
    shifted = batch.get("shift_labels")
    if shifted is None:
        return weights
    if column == TOKEN_WEIGHT and "shift_labels" in rows[0]:
        reason = "it could belong to the rows' labels or to their shift_labels: remove the latter"
        raise refusal(column, reason)
    following = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    if shifted.shape != following.shape or (shifted != following)[shifted != IGNORED].any():
        reason = "shift_labels are not the labels moved by one: let the collator return it for them"
        raise refusal(column, reason)
    return F.pad(weights[:, 1:], (0, 1))
