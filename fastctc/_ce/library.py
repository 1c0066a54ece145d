"""Cross-entropy's `torch.library` ops, which allocate the results and call a backend.

They are opaque to torch.compile, and private: `CrossEntropyFunction` checks their shapes.
"""

from typing import Any

from torch import Tensor

from fastctc._ce.arguments import Tokens
from fastctc._ce.tokens import check_labels, divided, flat_on, refuse_meta_tokens
from fastctc._devices import to_device
from fastctc._library import define
from fastctc.backends import resolve
from fastctc.backends.heads import TokenGradient, TokenOptions, TokenProblem
from fastctc.backends.interface import empty_gradient, empty_token_results

TOKENS_SCHEMA = (
    "Tensor target, Tensor? mask, Tensor? token_weight, Tensor? class_weight, int ignore_index"
)
OPTIONS_SCHEMA = "float scale, float softcap, float smoothing, float z_loss"


def _forward(
    requested_backend: str,
    x: Tensor,
    normalizer: Tensor | None,
    reduction: str,
    classes_last: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    """Returns the loss, the divisor, the labels and the terms."""
    tokens, options = Tokens._make(fields[:5]), TokenOptions._make(fields[5:])
    backend, out = resolve(requested_backend, x.device, x.dtype), empty_token_results(x)
    if not backend.token_loss(TokenProblem(x, *flat_on(x.device, tokens), options), out):
        hint = "" if classes_last else ": if the classes come last, pass dim=-1"
        check_labels(tokens, x.shape[2], "input", hint)
    # torch's sums are in a fixed order and use the whole device, for millions of tokens too.
    divisor = to_device("normalizer", normalizer, x.device)
    if divisor is not None:
        divisor = divisor.clone()
    elif reduction == "mean":
        divisor = out.weight.sum()
    if reduction == "none":
        loss = out.loss.resize_(tokens.target.shape)  # not a view, so that callers may change it
    else:
        loss = divided(out.loss.sum(), divisor)
    return loss, out.loss.new_ones(()) if divisor is None else divisor, out.labels, out.terms


def _forward_shapes(
    _: str, x: Tensor, normalizer: Tensor | None, reduction: str, classes_last: bool, *fields: Any
) -> tuple[Tensor, ...]:
    tokens, out = Tokens._make(fields[:5]), empty_token_results(x)
    refuse_meta_tokens(tokens, normalizer, x)
    loss = out.loss.new_empty(tokens.target.shape if reduction == "none" else ())
    return loss, loss.new_empty(()), out.labels, out.terms


def _fill_gradient(
    requested_backend: str,
    x: Tensor,
    upstream: Tensor,
    divisor: Tensor,
    labels: Tensor,
    terms: Tensor,
    class_weight: Tensor | None,
    *options: float,
    grad: Tensor,
) -> None:
    # Saved-tensor hooks may give tensors back with other strides.
    problem = TokenGradient(
        x,
        grad,
        labels.contiguous(),
        terms.contiguous(),
        to_device("weight", class_weight, x.device),
        upstream if upstream.dim() <= 1 else upstream.reshape(-1),
        divisor,
        TokenOptions._make(options),
    )
    resolve(requested_backend, x.device, x.dtype).token_gradient(problem)


def _backward(requested_backend: str, x: Tensor, *fields: Any) -> Tensor:
    grad = empty_gradient(x)
    _fill_gradient(requested_backend, x, *fields, grad=grad)
    return grad


def _backward_in_place(requested_backend: str, x: Tensor, *fields: Any) -> None:
    _fill_gradient(requested_backend, x, *fields, grad=x)


ce_forward = define(
    "_ce_forward(str backend, Tensor x, Tensor? normalizer, str reduction, bool classes_last,"
    f" {TOKENS_SCHEMA}, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward_shapes,
)
_SAVED = "Tensor upstream, Tensor divisor, Tensor labels, Tensor terms, Tensor? class_weight"
ce_backward = define(
    f"_ce_backward(str backend, Tensor x, {_SAVED}, {OPTIONS_SCHEMA}) -> Tensor",
    _backward,
    lambda _, x, *rest: empty_gradient(x),
)
ce_backward_in_place = define(
    f"_ce_backward_in_place(str backend, Tensor(a!) x, {_SAVED}, {OPTIONS_SCHEMA}) -> ()",
    _backward_in_place,
    lambda *_: None,
)
