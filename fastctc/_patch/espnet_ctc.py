"""ESPnet's CTC module, and the self-conditioned heads of OWSM-CTC.

OWSM-CTC's encoder feeds back `conditioning_layer(ctc.softmax(states))`, and the model computes
those states' losses only afterwards. To project them once, the conditioning layer computes the
loss too, from the batch's targets. The model gets it when it asks for that very loss.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._core.internals import is_unhooked
from fastctc._linear.arguments import is_plain_linear
from fastctc._patch.espnet_conv import loaded
from fastctc._patch.swap import Choice, Swap, own, sharing, why_not_stock


class _Softmax(NamedTuple):
    """Stands for `ctc.softmax(states)`, on its way to the conditioning layer."""

    states: Tensor


class _Call:
    """What the model's parts share during one forward pass."""

    def __init__(self, ctc: Any, na: int, texts: list[tuple[Tensor, Tensor]]) -> None:
        self.ctc, self.na = ctc, na
        self.texts = texts  # for the heads still to come; empty where their losses are not shared
        self.frames: Any = None
        self.losses: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []  # states, labels, loss


def _options(ctc: Any, **more: Any) -> dict[str, Any]:
    return dict(blank=ctc.ctc_loss.blank, zero_infinity=ctc.ctc_loss.zero_infinity, **more)


class Ctc(Swap):
    what = "linear_ctc_loss"

    def forward(self: Any, hs_pad: Tensor, hlens: Tensor, ys_pad: Tensor, ys_lens: Tensor) -> Any:
        states = F.dropout(hs_pad, self.dropout_rate)  # in evaluation too, as ESPnet has it
        labels, layer, batch = (ys_pad, hlens, ys_lens), self.ctc_lo, len(hs_pad)
        options = _options(self, reduction="sum" if self.reduce else "none")
        if is_plain_linear(layer):
            loss = fastctc.linear_ctc_loss(
                states, layer.weight, *labels, linear_bias=layer.bias, **options
            )
        else:
            loss = fastctc.ctc_loss(
                layer(states), *labels, from_logits=True, batch_first=True, **options
            )
        return (loss / batch).to(hs_pad.dtype)

    def softmax(self: Any, hs_pad: Tensor) -> Any:
        return _Softmax(hs_pad) if self._fastctc_call else super().softmax(hs_pad)  # type: ignore[misc]


class FirstLayer(Swap):
    what = "its own code, and tells the self-conditioned heads the lengths"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states, mask = super().forward(*args, **kwargs)
        if self._fastctc_call:
            self._fastctc_call.frames = mask.squeeze(1).sum(1)
        return states, mask


class Conditioning(Swap):
    what = "self_conditioned_ctc, in training"

    def forward(self: Any, input: Any) -> Any:
        if not isinstance(input, _Softmax):
            return super().forward(input)
        call, states = self._fastctc_call, input.states
        head = call.ctc.ctc_lo
        fused = functools.partial(
            fastctc.self_conditioned_ctc,
            states,
            head.weight,
            self.weight,
            linear_bias=head.bias,
            cond_bias=self.bias,
        )
        if not call.texts or call.frames is None:
            return fused(None, None, None)[1]
        text, sizes = call.texts.pop(0)
        kept = (text != call.na).all(1)  # ESPnet drops the others, and divides by the number kept
        options = _options(call.ctc, reduction="sum", sample_weight=kept, normalizer=kept.sum())
        loss, conditioning = fused(text, call.frames, sizes.where(kept, 0), **options)
        assert loss is not None
        call.losses.append((states, (text, call.frames, sizes), loss.to(states.dtype)))
        return conditioning


class Owsm(Swap):
    what = "its own code, with each self-conditioned head projected once at a CTC dropout of 0"

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        return {"_argument_names": tuple(inspect.signature(original.forward).parameters)[1:]}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        ctc, layer = self.ctc, self.encoder.conditioning_layer
        ours = isinstance(ctc, Ctc) and isinstance(layer, Conditioning)
        if not (self.training and ours and is_plain_linear(ctc.ctc_lo) and is_unhooked(layer)):
            return super().forward(*args, **kwargs)
        batch, texts = dict(zip(self._argument_names, args, strict=False)) | kwargs, []
        # Dropout comes before the output layer on the way to the loss, but not to the softmax.
        if ctc.dropout_rate == 0 and ctc.reduce and self.interctc_weight != 0 and is_unhooked(ctc):
            names = ["text_ctc" if asr_only else "text" for asr_only in self.ctc_asr_only[:-1]]
            texts = [(batch[name], batch[f"{name}_lengths"]) for name in names]
        first = [
            part for part in self.encoder.encoders[0].modules() if isinstance(part, FirstLayer)
        ]
        with sharing([self, ctc, layer, *first], _Call(ctc, self.na, texts)):
            return super().forward(*args, **kwargs)

    def _calc_ctc_loss(
        self: Any, states: Tensor, frames: Tensor, text: Tensor, sizes: Tensor
    ) -> Any:
        for known, labels, loss in self._fastctc_call.losses if self._fastctc_call else ():
            if known is states and _same_labels(labels, (text, frames, sizes), self.na):
                return loss, None
        return super()._calc_ctc_loss(states, frames, text, sizes)  # type: ignore[misc]


def _same_labels(used: tuple[Tensor, ...], asked: tuple[Tensor, ...], na: int) -> bool:
    """The model may have cut padding off the text, or changed its value."""
    width = asked[0].shape[1]
    mine = (used[0][:, :width], *used[1:])
    same = all(torch.equal(a, b.to(a.device)) for a, b in zip(mine, asked, strict=True))
    return same and not (used[0][:, width:] == na).any()


def _why_not_swapped(ctc: Any) -> str | None:
    cls = loaded("asr.ctc", "CTC")
    if not isinstance(ctc, cls):
        return "it is not ESPnet's CTC"
    if ctc.ctc_type != "builtin":
        return f"its type is {ctc.ctc_type!r}, not 'builtin'"
    if why_not_stock(ctc.ctc_loss, nn.CTCLoss) or ctc.ctc_loss.reduction != "none":
        return "its ctc_loss has been changed"
    return why_not_stock(ctc, cls, "loss_fn", "softmax")


def _why_not_fused(model: Any) -> str | None:
    encoder = loaded("asr.encoder.e_branchformer_ctc_encoder", "EBranchformerCTCEncoder")
    if not isinstance(model.encoder, encoder) or own(model.encoder) is not encoder.forward:
        return "its encoder is not ESPnet's EBranchformerCTCEncoder"
    if reason := _why_not_swapped(model.ctc):
        return f"its ctc was left: {reason}"
    if why_not_stock(model.encoder.conditioning_layer, nn.Linear):
        return "its conditioning layer is not a plain Linear"
    return why_not_stock(
        model, loaded("s2t.espnet_ctc_model", "ESPnetS2TCTCModel"), "_calc_ctc_loss"
    )


def choose(module: Any) -> Iterator[Choice]:
    if isinstance(module, loaded("asr.ctc", "CTC")):
        reason = _why_not_swapped(module)
        yield Choice(module, reason or Ctc)
        if isinstance(module.ctc_loss, nn.Module):  # "builtin2" reaches into torch's own grad_fn
            yield Choice(module.ctc_loss, None)
    elif isinstance(module, loaded("s2t.espnet_ctc_model", "ESPnetS2TCTCModel")):
        if not getattr(module.encoder, "interctc_use_conditioning", False):
            return
        reason = _why_not_fused(module)
        yield Choice(module, reason or Owsm)
        if reason is None:
            yield Choice(module.encoder.conditioning_layer, Conditioning)
            layer = loaded("asr.encoder.e_branchformer_ctc_encoder", "EBranchformerEncoderLayer")
            for part in module.encoder.encoders[0].modules():  # it may have been wrapped
                if isinstance(part, layer):
                    yield Choice(part, FirstLayer)
