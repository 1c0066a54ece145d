"""The losses of TRL's distillation trainers, on our ops.

`DistillationTrainer` calls one function of its module with both models' hidden states. The trainer
gets a copy of the calling method, in which that function's name means ours. `GKDTrainer` has a
method that takes both models' logits, of which the student's are those of a swapped head.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastctc
from fastctc._patch.libraries.transformers.inspection import is_librarys
from fastctc._patch.libraries.trl.log_probs import ZERO_3
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.functions import copy_of
from fastctc._patch.swap.proof import why_failed
from fastctc._patch.swap.usage import Usage

_CHUNKED_LOSS = "_chunked_divergence_loss"
_Function = Callable[..., Any]


class TrainersLoss(NamedTuple):
    """One of a trainer's methods, and how to replace it."""

    name: str
    description: str
    takes_logits: bool  # if so, the student's head has to be swapped too
    theirs: _Function  # the loss inside it
    ours: _Function  # the same on our op; it gives a reason in place of a result if it declines
    trial: Callable[[_Function, float], object]  # of either, for a beta

    def why_unproven(self) -> str | None:
        def compare() -> None:
            for beta in (0.0, 0.3, 1.0):
                wanted = self.trial(self.theirs, beta)
                torch.testing.assert_close(
                    self.trial(self.ours, beta), wanted, rtol=1e-3, atol=1e-4
                )

        return why_failed(compare)

    def run(self, trainer: Any, original: type, /, *args: Any, **kwargs: Any) -> Any:
        """The method, for a patched trainer whose own class is `original`."""
        usage: Usage = trainer._fastctc.usage

        def loss(*args: Any, **kwargs: Any) -> Any:
            result = _why_not_called(self.ours, args, kwargs) or self.ours(*args, **kwargs)
            if isinstance(result, str):
                usage.declined = result
                return self.theirs(*args, **kwargs)
            usage.ran += 1
            return result

        if self.takes_logits:
            return loss(*args, **kwargs)
        caller = copy_of(getattr(original, self.name), new_globals={_CHUNKED_LOSS: loss})
        return caller(trainer, *args, **kwargs)


def members(original: type) -> dict[str, _Function]:
    """Those that the subclass of a patched trainer's class gets."""
    loss = loss_of(original)
    if loss is None or loss.why_unproven():
        return {}

    def method(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return loss.run(trainer, original, *args, **kwargs)

    return {loss.name: method}


def loss_of(trainer_class: type) -> TrainersLoss | None:
    """That of a distillation trainer, unless a user's subclass has its own."""
    caller: Any = getattr(trainer_class, "_compute_loss", None)
    if is_librarys(caller) and _CHUNKED_LOSS in caller.__globals__:
        return TrainersLoss(
            name="_compute_loss",
            description="linear_distillation_loss in place of TRL's chunked divergence",
            takes_logits=False,
            theirs=caller.__globals__[_CHUNKED_LOSS],
            ours=_of_hidden_states,
            trial=_try_hidden_states,
        )
    of_logits = getattr(trainer_class, "generalized_jsd_loss", None)
    if of_logits is not None and is_librarys(of_logits):
        return TrainersLoss(
            name="generalized_jsd_loss",
            description="distillation_loss, or linear_distillation_loss on a swapped head's logits",
            takes_logits=True,
            theirs=of_logits,
            ours=_of_logits,
            trial=_try_logits,
        )
    return None


def _why_not_called(ours: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    try:
        inspect.signature(ours).bind(*args, **kwargs)
    except TypeError as error:
        return f"TRL gave its loss other arguments than fastctc knows: {error}"
    return None


def _of_hidden_states(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor] | str:
    """The loss, the sum of the student's entropies, and the number of tokens."""
    if hasattr(student_lm_head_weight, "ds_id") or hasattr(teacher_lm_head_weight, "ds_id"):
        return ZERO_3
    student = (student_hidden_states, student_lm_head_weight, student_lm_head_bias)
    teacher = (teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias)
    x, weight, bias = _as_layer(*student, vocab_size)
    teacher_x, teacher_weight, teacher_bias = _as_layer(*teacher, vocab_size)
    if reason := why_not_plain_call(x, weight, bias, teacher_x, teacher_weight, teacher_bias):
        return reason

    mask = completion_mask != 0
    loss, stats = fastctc.linear_distillation_loss(
        x,
        weight,
        teacher_x,
        teacher_weight,
        linear_bias=bias,
        teacher_bias=teacher_bias,
        beta=beta,
        temperature=temperature,
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
        mask=mask,
        normalizer=_as_number(num_items_in_batch),
        return_stats=True,
    )
    return loss, stats.entropy.sum(), mask.sum()


def _as_layer(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gathered, cut and cast as TRL does it."""

    def prepared(parameter: Tensor) -> Tensor:
        if hasattr(parameter, "full_tensor"):  # FSDP2 has not gathered it
            parameter = parameter.full_tensor()
        if classes is not None:
            parameter = parameter[:classes]
        is_cast_later = torch.is_autocast_enabled(hidden.device.type)
        return parameter if is_cast_later else parameter.to(hidden.dtype)

    return hidden, prepared(weight), None if bias is None else prepared(bias)


def _of_logits(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    num_items_in_batch: Tensor | int | None = None,
) -> Any:
    """The names and the defaults are TRL's."""
    if labels is None or reduction != "batchmean":
        return "it was called without labels, or with another reduction than its default"
    if reason := why_not_plain_call(student_logits, teacher_logits, labels):
        return reason
    return fastctc.distillation_loss(
        student_logits,
        teacher_logits,
        beta=beta,
        temperature=temperature,
        mask=labels != -100,
        normalizer=_as_number(num_items_in_batch),
    )


def _as_number(items: Tensor | int | None) -> Tensor | int | None:
    return items.squeeze() if isinstance(items, Tensor) else items


def _try_hidden_states(function: _Function, beta: float) -> object:
    torch.default_generator.manual_seed(0)
    shapes = ((2, 3, 4), (2, 3, 6), (5, 4), (5, 6), (5,), (5,))
    x, teacher_x, weight, teacher_weight, bias, teacher_bias = (
        torch.randn(shape, dtype=torch.float32).requires_grad_() for shape in shapes
    )
    results = function(
        x,
        teacher_x.detach(),
        weight,
        teacher_weight.detach(),
        torch.tensor([[1, 1, 0], [1, 0, 1]]),
        beta,
        num_items_in_batch=7,
        student_lm_head_bias=bias,
        teacher_lm_head_bias=teacher_bias.detach(),
        student_logit_scale=1.3,
        teacher_logit_scale=0.6,
        student_final_logit_softcapping=3.0,
        teacher_final_logit_softcapping=2.0,
        temperature=0.7,
    )
    return results, torch.autograd.grad(results[0], [x, weight, bias])


def _try_logits(function: _Function, beta: float) -> object:
    torch.default_generator.manual_seed(0)
    logits, teacher = torch.randn(2, 2, 3, 5, dtype=torch.float32)
    labels = torch.tensor([[1, 1, -100], [1, -100, 1]])
    mean = function(logits.requires_grad_(), teacher, labels, beta)
    total = function(logits, teacher, labels, beta, 0.7, num_items_in_batch=7)
    return mean, total, torch.autograd.grad(mean + total, logits)
