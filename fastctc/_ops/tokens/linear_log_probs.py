"""`linear_log_probs`: each token's statistics, from an output layer's chunks."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks
from fastctc._core.modules import describe, settings
from fastctc._core.op import Maker, entry
from fastctc._linear.arguments import Dtypes, Layer, is_plain_linear
from fastctc._ops.tokens.arguments import as_ignore_index, as_options, as_tokens, plain_stats
from fastctc._ops.tokens.head import Saved, TokenHead, as_layer
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenOptions, Tokens, TokenStats, transform

_SETTINGS = "ignore_index logit_scale softcap temperature entropy"


@entry(TokenStats)
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Any:
    """`(F.linear(input, linear_weight, linear_bias) / temperature).log_softmax(-1)` at `target`,
    holding one chunk of logits at a time. Tokens that do not count cost no products, except in a
    small call on a GPU.

    Args:
        input: `(..., D)`.
        linear_weight: `(V, D)`.
        target: `(...)` class indices. Labels are not shifted.
        linear_bias: `(V,)`.
        ignore_index: the target of a token that does not count.
        mask: false, or zero, for a token that does not count.
        logit_scale: multiplies the logits first.
        softcap: then caps them as `softcap * tanh(logits / softcap)`.
        temperature: then divides them.
        entropy: whether to return the entropy.

    Returns:
        `TokenStats` in float32, or in float64 for float64 input. Its `log_probs`, `logsumexp` and
        `entropy` have gradients.
    """
    layer, dtypes = as_layer(input, linear_weight, linear_bias, target)
    tokens = as_tokens(target, None, None, mask, input, linear_weight.shape[0])
    options = _as_settings(ignore_index, logit_scale, softcap, temperature, entropy)
    return Inputs(layer, tokens), Options(dtypes, *options)


@checks.remembered
def _as_settings(
    ignore_index: Any, logit_scale: Any, softcap: Any, temperature: Any, entropy: Any
) -> tuple[TokenOptions, int, bool]:
    scale, cap, *_ = as_options(logit_scale, softcap, 0.0, 0.0)
    if (divisor := checks.as_number("temperature", temperature)) <= 0:
        raise ValueError(f"temperature must be positive, not {temperature}")
    # Dividing capped logits is the same as dividing both the scale and the cap.
    options = as_options(scale / divisor, cap / divisor if cap else None, 0.0, 0.0)
    return options, as_ignore_index(ignore_index), checks.as_flag("entropy", entropy)


class LinearLogProbs(nn.Module):
    """An output layer, `linear`, with `fastctc.linear_log_probs`, which has the details.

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
        ignore_index: int | None = -100,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
    ) -> None:
        super().__init__()
        _as_settings(ignore_index, logit_scale, softcap, temperature, entropy)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.ignore_index = ignore_index
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.temperature = temperature
        self.entropy = entropy

    def forward(self, input: Tensor, target: Tensor, *, mask: Tensor | None = None) -> TokenStats:
        shared: Any = settings(self, _SETTINGS) | dict(mask=mask)
        if not is_plain_linear(self.linear):
            return _of_logits(self.linear(input), target, **shared)
        layer = self.linear
        return linear_log_probs(input, layer.weight, target, linear_bias=layer.bias, **shared)

    def extra_repr(self) -> str:
        return describe(self, _SETTINGS)


def _of_logits(
    logits: Tensor,
    target: Tensor,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> TokenStats:
    options, ignored, _ = _as_settings(ignore_index, logit_scale, softcap, temperature, entropy)
    if checks.require_tensor("target", target).shape != logits.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(logits.shape[:-1])}, not {tuple(target.shape)}"
        )
    tokens = as_tokens(target, None, None, mask, logits, None)
    tokens = Tokens._make([x if x is None else x.to(logits.device) for x in tokens])
    z = logits.to(result_dtype(logits))
    z = z if options[:2] == (1, 0) else transform(z, options)[0]
    stats = plain_stats(z, tokens.target, tokens.counting(ignored))
    return stats if entropy else stats._replace(entropy=None)


def plain_linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Any = None, **options: Any
) -> TokenStats:
    return _of_logits(F.linear(input, linear_weight, linear_bias), target, **options)


class Inputs(NamedTuple):
    layer: Layer
    tokens: Tokens


class Options(NamedTuple):
    dtypes: Dtypes
    logits: TokenOptions
    ignore_index: int
    entropy: bool


class _Op(TokenHead, of=linear_log_probs, plain=plain_linear_log_probs, named="LinearLogProbs"):
    types, results, constants = (Inputs, Options, Saved), 3, 2

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        return super().example(make, *sizes) | dict(entropy=True)

    def is_early(self, o: Options) -> bool:
        return False

    def by_token(self, losses: Tensor, stats: Any) -> tuple[Tensor, ...]:
        return stats.log_probs, stats.logsumexp, stats.entropy, stats.argmax, stats.mean_logit

    def public(self, results: Any, o: Options) -> TokenStats:
        log_probs, logsumexp, entropy, argmax, mean_logit = results
        return TokenStats(log_probs, entropy if o.entropy else None, argmax, logsumexp, mean_logit)

    def factors(self, upstream: Any) -> tuple[Any, Tensor | None]:
        if upstream[1] is upstream[2] is None:  # a token's loss is minus its log-probability
            return -upstream[0].reshape(-1), None
        zeros = torch.zeros_like(next(x for x in upstream if x is not None))
        return True, torch.stack([(zeros if x is None else x).reshape(-1) for x in upstream], 1)
