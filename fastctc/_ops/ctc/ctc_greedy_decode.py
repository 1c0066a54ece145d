"""`ctc_greedy_decode`: each frame's best class, and CTC's rule for repeats and blanks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import checks
from fastctc._linear.arguments import Layer, check_layer
from fastctc._ops.ctc.labels import Lengths
from fastctc._ops.tokens.linear_log_probs import linear_log_probs
from fastctc._primitives import frame_mask
from fastctc._torch.devices import check_lengths, debugging, to_device

_PADDING = -1  # which is also the best class of a token that does not count


@torch.no_grad()
def ctc_greedy_decode(
    input: Tensor,
    input_lengths: Lengths | None = None,
    *,
    linear_weight: Tensor | None = None,
    linear_bias: Tensor | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """For each sample, `path[path != blank]`, where `path` is
    `scores[:length].argmax(-1).unique_consecutive()`. Ties go to the lowest class.

    Args:
        input: `(B, T, V)` logits or log-probabilities, with any strides. With `linear_weight`,
            `(B, T, D)` hidden states, whose full logits then never exist.
        input_lengths: each sample's frames, or all T. Later frames are never used.
        linear_weight: `(V, D)`, of the output layer.
        linear_bias: `(V,)`.
        blank: the blank class.

    Returns:
        The `(B, T)` tokens, which are padded with -1, and each sample's number of them.
    """
    shape = checks.require_floats("input", input).shape
    if len(shape) != 3:
        hint = ": for one sample, pass input[None]" if len(shape) == 2 else ""
        last = "V" if linear_weight is None else "D"
        raise ValueError(f"input must have shape (B, T, {last}), not {tuple(shape)}{hint}")
    layer = _as_layer(input, linear_weight, linear_bias)
    classes = shape[2] if layer is None else len(layer.linear_weight)
    blank = checks.as_integer("blank", blank)
    if not 0 <= blank < classes:
        name = "input" if layer is None else "linear_weight"
        raise ValueError(f"blank is {blank}, but {name} has {classes} classes")
    counts = None if input_lengths is None else _frames_that_count(input_lengths, input)
    return _collapse(_best_classes(input, layer, counts), blank)


def _as_layer(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Layer | None:
    if weight is None:
        if bias is not None:
            raise ValueError("linear_bias was given without linear_weight")
        return None
    layer = Layer(input, weight, bias)
    check_layer(layer)
    return layer


def _frames_that_count(input_lengths: Lengths, input: Tensor) -> Tensor:
    batch, time, _ = input.shape
    lengths = checks.as_lengths("input_lengths", input_lengths)
    if lengths.numel() != batch:
        raise ValueError(
            f"input_lengths has {lengths.numel()} entries, but input has a batch of {batch}"
        )
    lengths = lengths.reshape(batch)
    if (lengths.is_cpu or input.is_cpu or debugging()) and not torch.compiler.is_compiling():
        check_lengths("input_lengths", lengths.tolist(), time, "the frames of input")
    return frame_mask(to_device("input_lengths", lengths, input.device), time)


def _best_classes(input: Tensor, layer: Layer | None, counts: Tensor | None) -> Tensor:
    if layer is None:
        best = input.argmax(-1)
        return best if counts is None else best.where(counts, _PADDING)
    any_target = torch.zeros(input.shape[:2], dtype=torch.int64, device=input.device)
    stats = linear_log_probs(
        input, layer.linear_weight, any_target, linear_bias=layer.linear_bias, mask=counts
    )
    return stats.argmax


def _collapse(best: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """Without making the host wait for a GPU."""
    batch, time = best.shape
    before = F.pad(best, (1, 0), value=_PADDING)[:, :time]
    is_kept = (best != before) & (best != blank) & (best != _PADDING)
    # Places count from 1, so that a first column can take what is dropped.
    places = is_kept.cumsum(1) * is_kept
    tokens = best.new_full((batch, time + 1), _PADDING).scatter_(1, places, best)
    return tokens[:, 1:].contiguous(), is_kept.sum(1)
