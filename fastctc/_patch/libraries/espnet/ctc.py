"""ESPnet's CTC module, and the self-conditioned heads of its ASR models and of OWSM-CTC.

The encoder feeds back `conditioning_layer(ctc.softmax(states))`, and the model computes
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
from fastctc._core.watching import saved_tensor_hooks
from fastctc._linear.arguments import is_plain_linear
from fastctc._patch.libraries.espnet.gating import loaded
from fastctc._patch.swap.base import Choice, Swap, own, why_declined, why_not_stock
from fastctc._patch.swap.proof import miniature, why_unproven
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.usage import note

# Each file's encoder, and the layers in its `encoders`, which return their states and the mask.
_ENCODERS = (
    ("e_branchformer_ctc_encoder", "EBranchformerCTCEncoder", "EBranchformerEncoderLayer"),
    ("e_branchformer_encoder", "EBranchformerEncoder", "EBranchformerEncoderLayer"),
    ("conformer_encoder", "ConformerEncoder", "EncoderLayer"),
    ("transformer_encoder", "TransformerEncoder", "EncoderLayer"),
)


class _Softmax(NamedTuple):
    """Stands for `ctc.softmax(states)`, on its way to the conditioning layer."""

    states: Tensor


def _modes() -> tuple[Any, ...]:
    """If the encoder changes these, a loss that is computed inside it is not the model's, or a
    checkpoint would run it again after the model's call is over."""
    hooks = None if torch.compiler.is_dynamo_compiling() else saved_tensor_hooks()
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda")), hooks


class _Call:
    """What the model's parts share during one forward pass."""

    def __init__(self, ctc: Any, na: int | None, texts: list[tuple[Tensor, Tensor]]) -> None:
        self.ctc, self.na = ctc, na
        self.texts = texts  # for the heads still to come; empty where their losses are not shared
        self.modes = _modes()
        self.frames: Any = None
        self.losses: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []  # states, labels, loss


def _options(ctc: Any, **more: Any) -> dict[str, Any]:
    return dict(blank=ctc.ctc_loss.blank, zero_infinity=ctc.ctc_loss.zero_infinity, **more)


def _is_plain(layer: Any) -> bool:
    return is_plain_linear(layer) and not why_declined(layer.weight, layer.bias)


def _why_not_builtin(ctc: Any) -> str | None:
    if ctc.ctc_type != "builtin":
        return f"its type is {ctc.ctc_type!r}, not 'builtin'"
    loss = ctc.ctc_loss
    usual = type(loss).forward is nn.CTCLoss.forward and is_unhooked(loss)
    return None if usual and loss.reduction == "none" else "its ctc_loss has been changed"


class Ctc(Swap):
    what = "linear_ctc_loss"

    def forward(self: Any, hs_pad: Tensor, hlens: Tensor, ys_pad: Tensor, ys_lens: Tensor) -> Any:
        if not note(self, why_declined(hs_pad, ys_pad) or _why_not_builtin(self)):
            return super().forward(hs_pad, hlens, ys_pad, ys_lens)
        states = F.dropout(hs_pad, self.dropout_rate)  # in evaluation too, as ESPnet has it
        labels, layer, batch = (ys_pad, hlens, ys_lens), self.ctc_lo, len(hs_pad)
        options = _options(self, reduction="sum" if self.reduce else "none")
        if _is_plain(layer):
            loss = fastctc.linear_ctc_loss(
                states, layer.weight, *labels, linear_bias=layer.bias, **options
            )
        else:
            loss = fastctc.ctc_loss(
                layer(states), *labels, from_logits=True, batch_first=True, **options
            )
        return (loss / batch).to(hs_pad.dtype)

    def softmax(self: Any, hs_pad: Tensor) -> Any:
        if (call := shared(self)) and call.modes == _modes() and not why_declined(hs_pad):
            return _Softmax(hs_pad)
        return super().softmax(hs_pad)  # type: ignore[misc]


_NOT_FUSED = "it was not training, its encoder was checkpointed, or a head has been changed"


class FirstLayer(Swap):
    what = "its own code, and tells the self-conditioned heads the lengths"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states, mask = super().forward(*args, **kwargs)
        call = shared(self)
        if note(self, None if call else _NOT_FUSED):
            call.frames = mask.squeeze(1).sum(1)
        return states, mask


class Conditioning(Swap):
    what = "self_conditioned_ctc, in training"

    def forward(self: Any, input: Any) -> Any:
        if not note(self, None if isinstance(input, _Softmax) else _NOT_FUSED):
            return super().forward(input)
        call, states = shared(self), input.states
        head = call.ctc.ctc_lo
        note(call.ctc, None)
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
        # ESPnet drops the samples that have no text, and divides by the number kept.
        kept = torch.ones_like(sizes).bool() if call.na is None else (text != call.na).all(1)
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
        ours = ours and self.training and _is_plain(ctc.ctc_lo) and not _why_not_builtin(ctc)
        ours = ours and is_unhooked(layer) and not why_declined(layer.weight, layer.bias)
        if not note(self, None if ours and not _trims(self.encoder) else _NOT_FUSED):
            return super().forward(*args, **kwargs)
        batch, texts = dict(zip(self._argument_names, args, strict=False)) | kwargs, []
        # Dropout comes before the output layer on the way to the loss, but not to the softmax.
        if ctc.dropout_rate == 0 and ctc.reduce and self.interctc_weight != 0 and is_unhooked(ctc):
            texts = [(batch[name], batch[f"{name}_lengths"]) for name in self._text_names()]
        first = [
            part for part in self.encoder.encoders[0].modules() if isinstance(part, FirstLayer)
        ]
        with sharing([self, ctc, layer, *first], _Call(ctc, getattr(self, "na", None), texts)):
            return super().forward(*args, **kwargs)

    def _text_names(self: Any) -> list[str]:
        """For each self-conditioned head, the field of the batch that has its targets."""
        return ["text_ctc" if asr_only else "text" for asr_only in self.ctc_asr_only[:-1]]

    def _calc_ctc_loss(
        self: Any, states: Tensor, frames: Tensor, text: Tensor, sizes: Tensor
    ) -> Any:
        call = shared(self)
        for known, labels, loss in call.losses if call else ():
            if known is states and _same_labels(labels, (text, frames, sizes), call.na):
                return loss, None
        return super()._calc_ctc_loss(states, frames, text, sizes)  # type: ignore[misc]


class Asr(Owsm):
    def _text_names(self: Any) -> list[str]:
        others = self.aux_ctc or {}
        return [others.get(str(i), "text") for i in sorted(self.encoder.interctc_layer_idx)]


def _trims(encoder: Any) -> bool:
    return bool(getattr(encoder, "ctc_trim", False))


def _same_labels(used: tuple[Tensor, ...], asked: tuple[Tensor, ...], na: int | None) -> bool:
    """The model may have cut padding off the text, or changed its value."""
    width = asked[0].shape[1]
    mine = (used[0][:, :width], *used[1:])
    same = all(torch.equal(a, b.to(a.device)) for a, b in zip(mine, asked, strict=True))
    return same and (na is None or not (used[0][:, width:] == na).any())


def _trial(ctc: Any) -> Any:
    loss = nn.CTCLoss(min(ctc.ctc_loss.blank, 5), "none", ctc.ctc_loss.zero_infinity)
    small = miniature(ctc, ctc_lo=nn.Linear(4, 6), ctc_loss=loss)
    text = torch.tensor([[1, 2, 2], [3, -1, -1]])
    text = (text + loss.blank).remainder(6).where(text > 0, -1)
    lengths = torch.tensor([[9, 6], [3, 1]])
    return small, (torch.randn(2, 9, 4, dtype=torch.float64), lengths[0], text, lengths[1])


def _why_not_swapped(ctc: Any) -> str | None:
    cls = loaded("asr.ctc", "CTC")
    if not isinstance(ctc, cls):
        return "it is not ESPnet's CTC"
    reason = _why_not_builtin(ctc) or why_not_stock(ctc, cls, "forward", "loss_fn", "softmax")
    return reason or why_unproven(Ctc, lambda: _trial(ctc))


def _why_not_fused(model: Any, cls: Any) -> str | None:
    encoder = model.encoder
    kinds = [loaded(f"asr.encoder.{file}", name) for file, name, _ in _ENCODERS]
    if not any(isinstance(encoder, kind) and own(encoder) is kind.forward for kind in kinds):
        return (
            "fastctc does not know its encoder: replace conditioning_layer(ctc.softmax(states)) "
            "there with fastctc.self_conditioned_ctc"
        )
    if _trims(encoder):
        return "ctc_trim needs the whole softmax"
    if reason := _why_not_swapped(model.ctc):
        return f"its ctc was left: {reason}"
    if why_not_stock(encoder.conditioning_layer, nn.Linear):
        return "its conditioning layer is not a plain Linear"
    return why_not_stock(model, cls, "forward", "_calc_ctc_loss")


def choose(module: Any) -> Iterator[Choice]:
    if isinstance(module, loaded("asr.ctc", "CTC")):
        yield Choice(module, _why_not_swapped(module) or Ctc)
        if isinstance(module.ctc_loss, nn.Module):  # "builtin2" reaches into torch's own grad_fn
            yield Choice(module.ctc_loss, None)
    for cls, swap in (
        (loaded("s2t.espnet_ctc_model", "ESPnetS2TCTCModel"), Owsm),
        (loaded("asr.espnet_model", "ESPnetASRModel"), Asr),
    ):
        if isinstance(module, cls) and getattr(module.encoder, "interctc_use_conditioning", False):
            reason = _why_not_fused(module, cls)
            yield Choice(module, reason or swap)
            if reason is None:
                yield Choice(module.encoder.conditioning_layer, Conditioning)
                layers = tuple(loaded(f"asr.encoder.{file}", name) for file, _, name in _ENCODERS)
                for part in module.encoder.encoders[0].modules():  # it may have been wrapped
                    if isinstance(part, layers):
                        yield Choice(part, FirstLayer)
