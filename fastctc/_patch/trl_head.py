"""TRL's head on `linear_log_probs`.

TRL's own `forward` still runs, with its scales, its gathering of shards and its auxiliary losses.
The model gets a copy of that function in which two global names mean something else.
"""

import inspect
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import fastctc
from fastctc._patch import trl_forward
from fastctc._patch.keywords import Refusing
from fastctc._patch.proof import why_failed
from fastctc._patch.sharing import shared, sharing
from fastctc._patch.swap import Choice, why_declined, why_not_plain_weights
from fastctc._patch.usage import note, review_after

_FUNCTION, _COMPACTS = "_ChunkedLogProbFunction", "_use_triton"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_PARAMETERS = """ctx hidden weight bias targets temperature chunk_size final_logit_softcapping
    logit_scale outputs support_ids score_ids"""
_ZERO = "ZeRO-3 frees its head's weight before the backward pass: use ZeRO-2 or FSDP2"


class TrlModel(Refusing):
    what = "linear_log_probs in place of TRL's head"
    passed_on = ("token_weight",)

    def _fastctc_patched(self) -> None:
        trl_forward.install(self, _head(trl_forward.find(self)))


def _token_stats(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    temperature: float,
    _: int,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    """What TRL's Function returns for these arguments."""
    if not torch.is_autocast_enabled(x.device.type):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    options: Any = dict(linear_bias=bias, logit_scale=scale, softcap=softcap)
    stats = fastctc.linear_log_probs(
        x, weight, target, temperature=temperature, entropy="entropy" in outputs, **options
    )
    squares = None
    if "log_sum_sq_probs" in outputs:  # half the temperature squares each exponential
        with torch.no_grad():
            cold = fastctc.linear_log_probs(
                x, weight, target, temperature=temperature / 2, **options
            )
            squares = cold.logsumexp - 2 * stats.logsumexp
    mean = stats.mean_logit if "mean_logits" in outputs else None
    is_top = stats.argmax == target if "is_top1" in outputs else None
    return stats.log_probs, stats.entropy, squares, mean, is_top, None


def _why_theirs(x: Tensor, weight: Tensor, bias: Tensor | None, *more: Any) -> str | None:
    *_, softcap, scale, _, support_ids, score_ids = more
    if support_ids is not None or score_ids is not None:
        return "TRL asked for a truncated distribution, or for more tokens than the label"
    if scale == 0 or softcap == 0:
        return "its scale or its softcap was 0"
    return _ZERO if hasattr(weight, "ds_id") else why_declined(x, weight, bias)


def _head(theirs: Any) -> Any:
    function = theirs.__globals__[_FUNCTION]

    def apply(*arguments: Any) -> Any:
        if note(shared(function), _why_theirs(*arguments)):
            return _token_stats(*arguments[:-2])
        return function.apply(*arguments)

    # With a `__name__`, torch.compile would look the names up in TRL's module.
    names = {name: value for name, value in theirs.__globals__.items() if name != "__name__"}
    names[_FUNCTION] = SimpleNamespace(apply=apply)
    names[_COMPACTS] = lambda device: True  # so that it passes on only the tokens that count
    copy = FunctionType(theirs.__code__.replace(), names, None, None, theirs.__closure__)
    copy.__kwdefaults__ = theirs.__kwdefaults__

    def head(model: Any, *args: Any, token_weight: Tensor | None = None, **kwargs: Any) -> Any:
        with sharing([function], model):
            outputs = copy(model, *args, **kwargs)
        review_after(model, outputs.log_probs)
        return outputs if token_weight is None else _weighted(outputs, token_weight, kwargs)

    return head


def _weighted(outputs: Any, weight: Tensor, kwargs: dict[str, Any]) -> Any:
    """SFTTrainer's loss is the sum of the log-probabilities, over the number of tokens."""
    shifted = kwargs.get("shift_labels") is not None
    shape = kwargs["shift_labels" if shifted else "labels"].shape
    if weight.shape != shape:
        raise ValueError(
            f"token_weight must have the labels' shape {tuple(shape)}, not {tuple(weight.shape)}"
        )
    plain, counts = outputs.log_probs, outputs.label_mask
    weight = (weight if shifted else weight[:, 1:]).to(plain).where(counts, 0)
    items = kwargs.get("num_items_in_batch")
    total = weight.sum() if items is None else torch.as_tensor(items)
    before = plain.sum() / (counts.sum().clamp(min=1) if items is None else items)
    outputs["log_probs"] = plain * weight
    outputs["loss"] = outputs.loss + before - outputs.log_probs.sum() / total.where(total != 0, 1)
    return outputs


def _compare(theirs: Any) -> None:
    """Raises unless TRL's Function takes what it did, and gives our results and gradients."""
    function, found = theirs.__globals__[_FUNCTION], []
    asked = inspect.getclosurevars(theirs).nonlocals["outputs"]
    names = list(inspect.signature(function.forward).parameters)
    known = {_FUNCTION, _COMPACTS} <= {*theirs.__code__.co_names} and {*asked} <= {*_OUTPUTS}
    if not known or names != _PARAMETERS.split():
        raise AssertionError
    torch.default_generator.manual_seed(0)
    layer = [torch.randn(s, dtype=torch.float32).requires_grad_() for s in ((6, 4), (5, 4), (5,))]
    both: Any = (function.apply, _token_stats)
    for run in both:
        results = run(*layer, torch.arange(6) % 5, 0.7, 8, 3.0, 1.3, _OUTPUTS)
        found.append([results, torch.autograd.grad((results[0] + results[1] ** 2).sum(), layer)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def choice(model: Any, trainer: Any) -> Choice:
    reason = why_not_plain_weights(model.get_output_embeddings())
    zero = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if getattr(zero, "zero_stage", None) == 3:
        reason = _ZERO
    elif trainer.args.device.type not in ("cpu", "cuda"):
        reason = f"fastctc has no kernels for {trainer.args.device.type}, so TRL's own head runs"
    elif why_failed(lambda: _compare(trl_forward.find(model))):
        reason = "this TRL's head differs from the one that fastctc knows: install trl 1.20"
    elif not trl_forward.can_install(model):
        reason = "its forward has been wrapped since TRL set it: patch the trainer before that"
    return Choice(model, reason or TrlModel, Refusing)
