"""Lays each row's `token_weight` out as the collator has laid out its labels."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

COLUMN = "token_weight"


def refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(f"{COLUMN} cannot be applied, since {reason}: remove or rename the column")


@dataclass
class WeightCollator:
    collator: Any
    cut: slice  # what a trainer has done to the rows' labels, but not to their weights
    claimed: bool  # whether the weights are for a user's own code, in whatever shape
    refusal: str | None  # why nothing would use them
    training: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("collator"), name)

    def __call__(self, rows: Any) -> Any:
        if not any(isinstance(row, Mapping) and COLUMN in row for row in rows):
            return self.collator(rows)
        refuse(None if self.claimed else self.refusal)
        batch, maker = None, getattr(self.collator, "__module__", None) or ""
        if self.claimed or not maker.startswith(("transformers.", "trl.")):
            # It may know the column, or hand ragged rows to a stock collator, which raises.
            with contextlib.suppress(ValueError, RuntimeError):
                batch = self.collator([dict(row) for row in rows])
            if batch is not None and (not isinstance(batch, Mapping) or self._has_weights(batch)):
                return batch
        if batch is None:
            batch = self.collator([{k: v for k, v in row.items() if k != COLUMN} for row in rows])
        if isinstance(batch.get("labels"), Tensor):
            batch[COLUMN] = self._laid_out(rows, batch)
        elif self.training:
            refuse("the collator returns no labels for it to follow")
        return batch

    def _has_weights(self, batch: Any) -> bool:
        if (given := batch.get(COLUMN)) is None or self.claimed:
            return given is not None
        return bool(getattr(given, "shape", ()) == getattr(batch.get("labels"), "shape", None))

    def _laid_out(self, rows: Any, batch: Any) -> Tensor:
        """A layout is taken only if it puts the rows' own tokens where the batch has its labels."""
        labels = batch["labels"]
        if any(row.get(COLUMN) is None for row in rows):
            raise ValueError(f"{COLUMN} must be in every row or in none")
        weights = [torch.as_tensor(row[COLUMN], dtype=torch.float32) for row in rows]
        fillers = [getattr(self, name, -100) for name in ("label_pad_token_id", "separator_id")]
        counts = ~torch.isin(labels, torch.tensor([-100, *fillers]))
        problem = f"the rows have no labels or input_ids for {COLUMN} to follow"
        for source in (name for name in ("labels", "label", "input_ids") if name in rows[0]):
            tokens = [torch.as_tensor(row[source], dtype=torch.int64) for row in rows]
            cut = [w[self.cut] if w.dim() else w for w in weights]
            wrong = [(w, t) for w, t in zip(cut, tokens, strict=True) if w.shape != t.shape]
            if wrong or tokens[0].dim() != 1:
                shapes = [tuple(x.shape) for x in (wrong or [(cut[0], tokens[0])])[0]]
                problem = f"{COLUMN} needs one value for each token, but a row has shape "
                problem += f"{shapes[0]} for {source} of shape {shapes[1]}"
                continue
            for layout in self._layouts(batch, len(rows)):
                if torch.equal(_arranged(tokens, *layout, -100)[counts], labels[counts]):
                    return _arranged(cut, *layout, 0)
            problem = (
                f"the collator does more to the labels than pad or join them, so {COLUMN} cannot "
                "follow them: let the collator return it, in the labels' shape"
            )
        raise ValueError(problem)

    def _layouts(self, batch: Any, count: int) -> Iterator[tuple[bool, bool, int]]:
        """Whether the rows are joined, whether padding comes first, and the width."""
        labels, mask = batch["labels"], batch.get("attention_mask")
        side = getattr(getattr(self, "tokenizer", None), "padding_side", None)
        left = side == "left" if side else isinstance(mask, Tensor) and not mask[..., 0].all()
        if labels.dim() == 2 and len(labels) in (1, count):
            yield from ((len(labels) != count, each, labels.shape[1]) for each in (left, not left))


def _arranged(rows: list[Tensor], joined: bool, left: bool, width: int, filler: int) -> Tensor:
    rows = [torch.cat(rows)] if joined else rows
    gaps = [(width - len(row), 0) if left else (0, width - len(row)) for row in rows]
    return torch.stack([F.pad(row, gap, value=filler) for row, gap in zip(rows, gaps, strict=True)])
