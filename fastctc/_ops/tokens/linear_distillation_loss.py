"""`linear_distillation_loss`: the divergence on the chunks of two output layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments
from fastctc._core.routes import Call, Routes, register
from fastctc._linear.arguments import Layer, LayerNames, check_layer, is_plain_linear
from fastctc._ops.tokens import head, sharded
from fastctc._ops.tokens.distillation_loss import distillation_loss, plain_distillation_loss
from fastctc._ops.tokens.soft.arguments import as_soft_tokens, as_teacher, of_distillation
from fastctc._ops.tokens.soft.head import Inputs, Options, SoftHead, SoftHeadWithStats
from fastctc._ops.tokens.soft.teacher import Teacher
from fastctc._ops.tokens.statistics import plain_stats
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import Tokens, TokenStats

_TEACHERS_NAMES = LayerNames("teacher_input", "teacher_weight", "teacher_bias")


@entry(Tensor, on_dtensors=sharded.run)
def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    target: Tensor | None = None,
    hard_weight: float = 0.0,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
) -> Call:
    """`distillation_loss(F.linear(input, linear_weight, linear_bias), F.linear(teacher_input,
    teacher_weight, teacher_bias), ...)`, holding one chunk of each model's logits at a time. Tokens
    that do not count cost no products, except in a small call on a GPU.

    Args:
        input: `(..., D)`.
        linear_weight: `(V, D)`.
        teacher_input: `(..., E)`. Without `teacher_weight`, it has the teacher's logits.
        teacher_weight: `(V, E)`. None of the teacher's tensors gets a gradient.
        linear_bias: `(V,)`, as is `teacher_bias`.
        logit_scale: multiplies the student's logits.
        softcap: then caps them as `softcap * tanh(logits / softcap)`, before the temperature.
        teacher_logit_scale: the same for the teacher, as is `teacher_softcap`.
        return_stats: whether to return the student's `TokenStats` too, at the temperature and
            without a gradient. Without a `target`, their `log_probs` are None.

    `distillation_loss` describes the other arguments and the result.
    """
    layer = Layer(input, linear_weight, linear_bias)
    dtypes = check_layer(layer)
    teacher, teacher_dtype = _as_teacher(layer, teacher_input, teacher_weight, teacher_bias)
    loss = of_distillation(
        beta,
        temperature,
        target is not None,
        hard_weight,
        ignore_index,
        reduction,
        logit_scale,
        softcap,
        teacher_logit_scale,
        teacher_softcap,
    )
    shape = tuple(input.shape[:-1])
    tokens = as_soft_tokens(target, None, token_weight, mask, input, shape, linear_weight.shape[0])
    divisor = checks.as_normalizer(normalizer, reduction, input)
    routes = _ROUTES_WITH_STATS if checks.as_flag("return_stats", return_stats) else _ROUTES
    options = Options(dtypes, teacher_dtype, loss)
    return routes.call_with(Inputs(layer, teacher, tokens, divisor), options)


class LinearDistillationLoss(nn.Module):
    """A student's output layer, `linear`, with `fastctc.linear_distillation_loss`, which describes
    the arguments. The teacher is given to each call, so that it is no part of the state dict.

    The full logits are formed only if `linear` has been wrapped or hooked.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        beta: float = 0.0,
        temperature: float = 1.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
        hard_weight: float = 0.0,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        of_logits = (logit_scale, softcap, teacher_logit_scale, teacher_softcap)
        of_distillation(beta, temperature, True, hard_weight, ignore_index, reduction, *of_logits)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.beta = beta
        self.temperature = temperature
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.teacher_logit_scale = teacher_logit_scale
        self.teacher_softcap = teacher_softcap
        self.hard_weight = hard_weight
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(
        self,
        input: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor | None = None,
        *,
        teacher_bias: Tensor | None = None,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        token_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        return_stats: bool = False,
    ) -> Any:
        shared: Arguments = {name: getattr(self, name) for name in _SETTINGS}
        shared |= dict(
            teacher_input=teacher_input,
            teacher_weight=teacher_weight,
            teacher_bias=teacher_bias,
            target=target,
            mask=mask,
            token_weight=token_weight,
            normalizer=normalizer,
            return_stats=return_stats,
        )
        linear = self.linear
        if not is_plain_linear(linear):
            return _on_logits(distillation_loss, linear(input), **shared)
        return linear_distillation_loss(input, linear.weight, linear_bias=linear.bias, **shared)

    def extra_repr(self) -> str:
        return describe(self, _SETTINGS)


_SETTINGS = ["beta", "temperature", "logit_scale", "softcap", "teacher_logit_scale"]
_SETTINGS += ["teacher_softcap", "hard_weight", "ignore_index", "reduction"]


def plain_linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    **options: Any,
) -> Any:
    logits = F.linear(input, linear_weight, linear_bias)
    return _on_logits(plain_distillation_loss, logits, teacher_input, teacher_weight, **options)


class LinearDistillationOp(SoftHead):
    function_name = "LinearDistillationLossFunction"
    sizes = head.EXAMPLE_SIZES

    def example(self, make: Maker, *sizes: int) -> Arguments:
        count, width, classes = sizes
        return head.example_head(make, *sizes) | dict(
            teacher_input=make.normal(count, 2 * width),
            teacher_weight=make.normal(classes, 2 * width, scale=width**-0.5),
        )


class LinearDistillationWithStatsOp(SoftHeadWithStats):
    function_name = LinearDistillationOp.function_name


_ROUTES = register(LinearDistillationOp(linear_distillation_loss, plain_linear_distillation_loss))
_ROUTES_WITH_STATS = Routes(
    LinearDistillationWithStatsOp(linear_distillation_loss, plain_linear_distillation_loss)
)


def _as_teacher(
    student: Layer, input: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Teacher, torch.dtype]:
    """As constants, with the dtype of their product's operands."""
    like = student.input
    classes = student.linear_weight.shape[0]
    if checks.require_floats("teacher_input", input).device != like.device:
        raise ValueError(f"teacher_input is on {input.device}, but input on {like.device}")
    if weight is None:
        if bias is not None:
            raise ValueError("teacher_bias needs teacher_weight: add it to the logits instead")
        name = "without teacher_weight, teacher_input"
        logits = as_teacher(name, input, like, (*like.shape[:-1], classes))
        return Teacher(logits, None, None), logits.dtype

    dtype = check_layer(Layer(input, weight, bias), _TEACHERS_NAMES).operand_dtype
    if input.shape[:-1] != like.shape[:-1]:
        raise ValueError(
            f"teacher_input must have the tokens of input, {tuple(like.shape[:-1])}, not "
            f"{tuple(input.shape[:-1])}"
        )
    if weight.shape[0] != classes:
        raise ValueError(
            f"teacher_weight has {weight.shape[0]} classes, but linear_weight has {classes}: if "
            "one of them is padded, pass a slice of it"
        )
    if dtype is torch.float64 and like.dtype is not torch.float64:
        raise TypeError(f"teacher_input is float64, but input is {like.dtype}")
    return Teacher(input.detach(), weight.detach(), None if bias is None else bias.detach()), dtype


def _on_logits(
    loss_of: Any,
    logits: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor | None,
    *,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_stats: bool = False,
    **options: Any,
) -> Any:
    """The op's results from the student's whole logits. `loss_of` is a `distillation_loss`."""
    teacher = teacher_input.detach()
    if teacher_weight is not None:
        with torch.no_grad():
            teacher = F.linear(teacher, teacher_weight, teacher_bias)
    logits = _scaled_and_capped(logits, logit_scale, softcap)
    teacher = _scaled_and_capped(teacher, teacher_logit_scale, teacher_softcap)
    loss = loss_of(logits, teacher, **options)
    return (loss, _stats_of(logits.detach(), **options)) if return_stats else loss


def _scaled_and_capped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    if scale != 1:
        logits = scale * logits.to(result_dtype(logits))
    if softcap:
        logits = softcap * torch.tanh(logits.to(result_dtype(logits)) / softcap)
    return logits


def _stats_of(
    logits: Tensor,
    temperature: float = 1.0,
    target: Tensor | None = None,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    **others: object,
) -> TokenStats:
    loss = of_distillation(0.0, temperature, target is not None, 0.0, ignore_index, "none")
    *shape, classes = logits.shape
    given = as_soft_tokens(target, None, token_weight, mask, logits, tuple(shape), classes)
    tokens = Tokens._make([None if each is None else each.to(logits.device) for each in given])
    tempered = logits.to(result_dtype(logits)) / temperature
    log_probs, *rest = plain_stats(tempered, tokens.target, tokens.counting(loss.ignore_index))
    return TokenStats._make([None if target is None else log_probs, *rest])
