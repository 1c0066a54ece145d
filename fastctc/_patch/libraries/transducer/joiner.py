"""What the swaps of all joiners share. Each is `Linear(dropout(activation(sum)))`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

import fastctc
from fastctc._linear.arguments import is_plain_linear
from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transducer.trial import CLASSES, FRAMES, STATES, WIDTH, trial_labels
from fastctc._patch.logits.joint import Joining, JointProjection
from fastctc._patch.swap.checks import why_not_plain_call, why_not_plain_weights
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.review import review_after
from fastctc._patch.swap.usage import NO_TRANSDUCER_LOSS
from fastctc._torch.compiler import must_be_one_graph, never_compiled
from fastctc._torch.hooks import has_global_hooks, is_unhooked

_Joiner = TypeVar("_Joiner", bound=nn.Module)

_ACTIVATIONS: dict[type[nn.Module], str | None] = {
    nn.ReLU: "relu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.LeakyReLU: "leaky_relu",
    nn.Identity: None,
}
_LEAKY_SLOPE = 0.01  # the op's
_ONE_STEP = "it was not given many frames and many labels to join, as in decoding"


class Layers(NamedTuple):
    """Those that come after the sum. The swap calls none of them."""

    activation: nn.Module
    output: nn.Module
    dropout: nn.Module | None = None


class JoinerSwap(heads.Head[_Joiner]):
    """A subclass's `run` asks `why_not_put_off` about the two terms of the sum, and returns
    `put_off` of them. Those terms are `(B, T, 1, H)` and `(B, 1, U + 1, H)`."""

    description = "linear_rnnt_loss, if its logits go to a transducer's loss"

    @classmethod
    def layers_of(cls, joiner: _Joiner) -> Layers:
        raise NotImplementedError

    @classmethod
    def why_changed(cls, joiner: _Joiner) -> str | None:
        """Why it may not be the library's own joiner."""
        raise NotImplementedError

    @classmethod
    def small_copy(cls, joiner: _Joiner) -> _Joiner:
        """With inputs of `WIDTH`, `CLASSES` outputs and no dropout."""
        raise NotImplementedError

    @classmethod
    def join(cls, joiner: _Joiner, encoder: Tensor, predictor: Tensor) -> Tensor:
        """Calls it as its model does, for `(B, T, H)` and `(B, U + 1, H)`."""
        raise NotImplementedError

    @classmethod
    def why_not_applicable(cls, joiner: _Joiner) -> str | None:
        reason = (
            cls.why_changed(joiner)
            or _why_not_fused(cls.layers_of(joiner))
            or why_not_plain_weights(cls.layers_of(joiner).output)
        )
        if reason:
            return f"{reason}, {heads.FULL_LOGITS}"
        return heads.why_hooked(joiner) or why_unproven(cls, lambda: cls._trial(joiner))

    def why_not_put_off(self, joiner: _Joiner, encoder: Tensor, predictor: Tensor) -> str | None:
        """Why the joiner has to compute its logits now."""
        if reason := why_not_a_grid(encoder, predictor):
            return reason
        layers = self.layers_of(joiner)
        if reason := _why_not_fused(layers) or heads.why_logits_are_watched(joiner):
            return reason
        if has_global_hooks():
            return "a hook on all modules has to see its layers' calls"
        output = cast(nn.Linear, layers.output)
        if reason := why_not_plain_call(encoder, predictor, output.weight, output.bias):
            return reason
        given = [encoder, predictor, output.weight]
        if output.bias is not None:
            given.append(output.bias)
        has_one_width = encoder.shape[3] == predictor.shape[3] == output.weight.shape[1]
        if not (has_one_width and predictor.is_floating_point() and heads.can_be_multiplied(given)):
            return "its inputs did not match its weight"
        if is_dynamo_compiling() and must_be_one_graph():
            return heads.ONE_GRAPH
        return _why_for_inference(output.weight)

    def put_off(self, joiner: _Joiner, encoder: Tensor, predictor: Tensor) -> Tensor:
        layers = self.layers_of(joiner)
        return _put_off(joiner, layers, encoder, predictor, between_graphs=is_dynamo_compiling())

    @classmethod
    def _trial(cls, joiner: _Joiner) -> Trial:
        small = cls.small_copy(joiner).train()
        join = functools.partial(cls.join, small)
        states = torch.randn(2, FRAMES + STATES, WIDTH)
        return Trial(small, states, call=functools.partial(_loss_and_logits, join))


def small_output_layer() -> nn.Linear:
    return nn.Linear(WIDTH, CLASSES)


def why_not_a_grid(encoder: Tensor, predictor: Tensor) -> str | None:
    """A decoder's calls end here, so this is asked first."""
    if encoder.dim() != 4 or predictor.dim() != 4:
        return _ONE_STEP
    batch, time, one_state, _ = encoder.shape
    same_batch, one_frame, states, _ = predictor.shape
    is_grid = batch == same_batch and batch > 0 and one_state == 1 and one_frame == 1
    return None if is_grid and time > 1 and states > 1 else _ONE_STEP


def _why_not_fused(layers: Layers) -> str | None:
    activation, output, dropout = layers
    has_other_slope = getattr(activation, "negative_slope", _LEAKY_SLOPE) != _LEAKY_SLOPE
    if type(activation) not in _ACTIVATIONS or has_other_slope:
        return "its activation is not one of those that linear_rnnt_loss has"
    if not is_plain_linear(output) or parametrize.is_parametrized(output):
        return "its output layer has hooks, or is not a plain Linear"
    if dropout is not None and type(dropout) is not nn.Dropout:
        return "its dropout is not torch's Dropout"
    if not (is_unhooked(activation) and (dropout is None or is_unhooked(dropout))):
        return "its activation or its dropout has hooks"
    return None


@never_compiled
def _why_for_inference(weight: Tensor) -> str | None:
    if torch.is_inference_mode_enabled() or weight.is_inference():
        return "it ran, or was built, in inference mode"
    return None


@never_compiled
def _put_off(
    joiner: nn.Module, layers: Layers, encoder: Tensor, predictor: Tensor, between_graphs: bool
) -> Tensor:
    dropout = 0.0
    if isinstance(layers.dropout, nn.Dropout) and layers.dropout.training:
        dropout = layers.dropout.p
    joining = Joining.drawn(_ACTIVATIONS[type(layers.activation)], dropout, encoder.device)
    output = cast(nn.Linear, layers.output)
    projection = JointProjection(
        encoder.squeeze(2), predictor.squeeze(1), joining, output.weight, output.bias
    )
    review_after(joiner, projection.input)
    logits = heads.logits_for(joiner, projection, between_graphs, NO_TRANSDUCER_LOSS)
    if not (joiner.training and projection.with_grad):
        projection.source.pause = None  # an evaluation is no step of training
    return logits


def _loss_and_logits(join: Callable[[Tensor, Tensor], Tensor], states: Tensor) -> tuple[Any, ...]:
    logits = join(*states.split([FRAMES, STATES], 1))
    loss = fastctc.rnnt_loss(logits, *trial_labels(blank=0), blank=0, reduction="none")
    return loss, logits.detach()
