"""The fused CTC head's `torch.library` ops, which run the chunks after the lattice.

A scalar `linear_ctc_loss` forms its gradients early, in one op. Everything else keeps `Labels` and
computes the logits again in backward. The ops are opaque to torch.compile, and private: the
Functions check their shapes.
"""

from typing import Any

import torch
from torch import Tensor

from fastctc._ctc.library import refuse_meta_labels
from fastctc._library import define, without_autocast
from fastctc._linear.early import chunk_unit, early_dtypes, empty_unit, largest_size
from fastctc._linear.layer import Chunk, OutputLayer, empty_gradients, own_dtypes
from fastctc._linear.products import Accumulator, Products
from fastctc._linear_ctc.lattice import Labels, logits_shape, no_labels, run_lattice, whole_loss
from fastctc.backends import resolve
from fastctc.backends.heads import FrameChunk
from fastctc.backends.interface import Backend, CtcProblem, empty_ctc_results, result_dtype

_NO_GRADIENTS = (None, None, None)


def _problem(hidden: Tensor, weight: Tensor, fields: Any, need_grad: bool) -> CtcProblem:
    return CtcProblem._make((logits_shape(hidden, weight), *fields, True, need_grad))


def _frames(
    chunk: Chunk,
    mode: str,
    labels: Labels,
    stats: Tensor | None = None,
    excess: Tensor | None = None,
    feedback: Tensor | None = None,
) -> FrameChunk:
    shape = (len(chunk.rows), labels.columns.shape[1])
    scratch = None if feedback is None else labels.factor.new_empty(shape)
    return FrameChunk(chunk.logits, feedback, mode, chunk.rows, *labels, stats, excess, scratch)


@without_autocast
def _early(
    requested_backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    *fields: Any,
) -> tuple[Tensor, ...]:
    """Returns the loss, and for `finish` a unit and the three early gradients of `needs`."""
    backend, products = (
        resolve(requested_backend, hidden.device, dtype),
        Products(hidden.device, dtype),
    )
    problem = _problem(hidden, weight, fields, any(needs))
    labels, results = run_lattice(backend, products, hidden, weight, bias, problem, hidden.is_cpu)
    unit = chunk_unit(
        products, hidden, (lambda: largest_size(results.scale)) if any(needs) else None
    )
    if unit.numel():
        labels.factor.mul_(unit)
    dtypes = early_dtypes(hidden, weight, dtype, needs)
    layer = OutputLayer(products, hidden, weight, bias, dtypes, labels.factor != 0)
    excess, mode = torch.zeros_like(labels.factor), "gradient" if any(needs) else "loss"
    for chunk in layer.chunks():
        backend.frame_chunk(_frames(chunk, mode, labels, results.stats, excess))
        layer.backpropagate(chunk)
    return whole_loss(results, excess), unit, *layer.gradients()


def _early_shapes(
    _: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    *fields: Any,
) -> tuple[Tensor, ...]:
    problem = _problem(hidden, weight, fields, False)
    refuse_meta_labels(problem, "hidden")
    loss, dtypes = empty_ctc_results(problem).loss, early_dtypes(hidden, weight, dtype, needs)
    return loss, empty_unit(hidden, dtype), *empty_gradients((hidden, weight, bias), dtypes, hidden)


@without_autocast
def _forward(
    requested_backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cond_weight: Tensor | None,
    cond_bias: Tensor | None,
    dtype: torch.dtype,
    need_grad: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    """Returns the loss (empty without targets), the conditioning (empty without its weight) and
    `Labels`."""
    backend, products = (
        resolve(requested_backend, hidden.device, dtype),
        Products(hidden.device, dtype),
    )
    if fields[0] is None:
        labels, results = no_labels(hidden, products.real), None
    else:
        problem = _problem(hidden, weight, fields, need_grad)
        labels, results = run_lattice(backend, products, hidden, weight, bias, problem, False)
    stats = None if results is None else results.stats
    excess = None if results is None else torch.zeros_like(labels.factor)
    conditioning = _empty_conditioning(hidden, cond_weight, dtype)
    if cond_weight is None:
        layer = OutputLayer(products, hidden, weight, bias, _NO_GRADIENTS, labels.factor != 0)
        for chunk in layer.chunks():
            backend.frame_chunk(_frames(chunk, "loss", labels, stats, excess))
    else:
        layer = OutputLayer(products, hidden, weight, bias, _NO_GRADIENTS, None)
        matrix = products.matrix(cond_weight.t())
        for chunk in layer.chunks():
            backend.frame_chunk(_frames(chunk, "softmax", labels, stats, excess))
            rows = products.narrow(chunk.logits, matrix)
            out = conditioning.flatten(0, 1)[chunk.span]
            if cond_bias is None:
                out.copy_(rows)
            else:
                torch.add(rows, products.operand(cond_bias), out=out)
    if results is None or excess is None:
        return labels.factor.new_empty(0), conditioning, *labels
    return whole_loss(results, excess), conditioning, *labels


def _empty_conditioning(hidden: Tensor, cond_weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    shape = (0,) if cond_weight is None else (*hidden.shape[:2], cond_weight.shape[0])
    return hidden.new_empty(shape, dtype=dtype)


def _forward_shapes(
    _: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cond_weight: Tensor | None,
    cond_bias: Tensor | None,
    dtype: torch.dtype,
    need_grad: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    labels = no_labels(hidden, result_dtype(hidden))
    loss = labels.factor.new_empty(0)
    if fields[0] is not None:
        problem = _problem(hidden, weight, fields, need_grad)
        refuse_meta_labels(problem, "hidden")
        results = empty_ctc_results(problem)
        label_logits = loss.new_empty(*hidden.shape[:2], results.columns.shape[1])
        loss = results.loss
        labels = Labels(labels.factor, results.columns, label_logits, results.posterior)
    return loss, _empty_conditioning(hidden, cond_weight, dtype), *labels


@without_autocast
def _backward(
    requested_backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cond_weight: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    upstream: Tensor | None,
    cond_upstream: Tensor | None,
    *saved: Tensor,
) -> tuple[Tensor, ...]:
    """The gradients of the four tensors, with those not in `needs` empty. An upstream gradient of
    None is zero."""
    backend, products = (
        resolve(requested_backend, hidden.device, dtype),
        Products(hidden.device, dtype),
    )
    # Saved-tensor hooks may give tensors back with other strides.
    labels = Labels(*(tensor.contiguous() for tensor in saved))
    if upstream is not None and any(needs[:3]):
        outer = upstream[:, None] if upstream.dim() else upstream
        factor = (labels.factor * outer).masked_fill_(~labels.factor.logical_and(outer), 0)
    else:
        factor = torch.zeros_like(labels.factor)
    labels = labels._replace(factor=factor)
    live = factor != 0 if cond_upstream is None else factor.logical_or(cond_upstream.any(-1))
    dtypes = own_dtypes((hidden, weight, bias), needs[:3])
    layer = OutputLayer(products, hidden, weight, bias, dtypes, live, may_wait=cond_weight is None)
    if cond_weight is None or cond_upstream is None:
        for chunk in layer.chunks():
            backend.frame_chunk(_frames(chunk, "gradient", labels))
            layer.backpropagate(chunk)
        return *layer.gradients(), hidden.new_empty(0)

    total = Accumulator(products, cond_weight, cond_weight.dtype, layer.count) if needs[3] else None
    _through_conditioning(backend, layer, labels, cond_weight, cond_upstream, total, any(needs[:3]))
    return *layer.gradients(), hidden.new_empty(0) if total is None else total.result()


def _through_conditioning(
    backend: Backend,
    layer: OutputLayer,
    labels: Labels,
    cond_weight: Tensor,
    cond_upstream: Tensor,
    cond_total: Accumulator | None,
    into_layer: bool,
) -> None:
    matrix, upstream = layer.products.matrix(cond_weight.t()), cond_upstream.flatten(0, 1)
    room = layer.empty_chunk() if into_layer else None
    for chunk in layer.chunks():
        rows = layer.gather(upstream, chunk.rows, chunk.span)
        if room is None:
            backend.frame_chunk(_frames(chunk, "softmax", labels))
        else:
            feedback = room[: rows.shape[0]]
            layer.products.widen(rows, matrix, None, feedback)
            backend.frame_chunk(_frames(chunk, "feedback", labels, feedback=feedback))
        if cond_total is not None:
            cond_total.add(rows.t(), chunk.logits)
        if room is not None:
            chunk = chunk._replace(logits=feedback)  # frees a lone chunk before the next gradient
            layer.backpropagate(chunk)


def _backward_shapes(_: str, *fields: Any) -> tuple[Tensor, ...]:
    parameters, needs = fields[:4], fields[5]
    return empty_gradients(parameters, own_dtypes(parameters, needs), parameters[0])


_LAYER = "str backend, Tensor hidden, Tensor weight, Tensor? bias"
_TARGETS = (
    "Tensor? targets, Tensor? input_lengths, Tensor? target_lengths, Tensor? sample_weight,"
    " Tensor? normalizer, int blank, SymInt longest, str reduction, bool zero_infinity"
)
head_early = define(
    f"_ctc_head_early({_LAYER}, ScalarType dtype, bool[] needs, {_TARGETS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _early,
    _early_shapes,
)
head_forward = define(
    f"_ctc_head_forward({_LAYER}, Tensor? cond_weight, Tensor? cond_bias, ScalarType dtype,"
    f" bool need_grad, {_TARGETS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward_shapes,
)
head_backward = define(
    f"_ctc_head_backward({_LAYER}, Tensor? cond_weight, ScalarType dtype, bool[] needs,"
    " Tensor? upstream, Tensor? cond_upstream, Tensor factor, Tensor columns, Tensor label_logits,"
    " Tensor posterior) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
