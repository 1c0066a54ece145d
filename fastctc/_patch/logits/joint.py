"""A call of a transducer's joiner that has been put off, together with its output layer."""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor

import fastctc
from fastctc._core.op import Arguments
from fastctc._ops.transducer.plain import plain_joiner
from fastctc._patch.logits.projection import Projection
from fastctc._primitives import result_dtype
from fastctc._primitives.cells import Transcripts
from fastctc._primitives.dropout import dropout_rule
from fastctc._primitives.joiner import Joiner, JoinerCells
from fastctc._torch.autocast import no_autocast
from fastctc._torch.watchers import is_plain
from fastctc.backends import current


class Joining(NamedTuple):
    """What a joiner does to the sum of its two inputs.

    The seed is drawn when the joiner is called. So its logits, their gradient and a fused loss all
    have the same dropout mask, in whatever order they are computed.
    """

    activation: str | None
    dropout: float
    seed: Tensor | None

    @staticmethod
    def drawn(activation: str | None, dropout: float, device: torch.device) -> "Joining":
        seed = torch.randint(1 << 62, (), device=device) if dropout > 0 else None
        return Joining(activation, dropout, seed)

    def hidden(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """`(B, T, U + 1, H)`, with a gradient."""
        with no_autocast(encoder):
            hidden = plain_joiner(encoder, predictor, self.activation, dropout=0.0)
            if self.seed is None:
                return hidden
            return (hidden * self._is_kept(hidden)).mul_(dropout_rule(self.dropout).kept_scale)

    def fused_loss(
        self, encoder: Tensor, predictor: Tensor, weight: Tensor, arguments: Arguments
    ) -> object:
        """`linear_rnnt_loss`, with this seed in the place of one that it would draw."""
        check = inspect.unwrap(fastctc.linear_rnnt_loss)
        arguments = arguments | dict(activation=self.activation)
        routes, inputs, options = check(encoder, predictor, weight, **arguments)
        inputs = inputs._replace(seed=self.seed)
        options = options._replace(dropout=self.dropout)
        if is_plain((encoder, predictor, weight, *arguments.values())):
            return routes.run_directly(inputs, options)
        return routes.run_watched(inputs, options, (), {})

    def _is_kept(self, hidden: Tensor) -> Tensor:
        """The op's own kernel gives the mask, as the rows of a joiner whose sums are all one."""
        batch, time, states, width = hidden.shape
        real = result_dtype(hidden)
        joiner = Joiner(
            encoder=hidden.new_ones(batch, time, width, dtype=real),
            predictor=hidden.new_zeros(batch, states, width, dtype=real),
            activation=None,
            seed=self.seed,
            dropout=dropout_rule(self.dropout),
        )
        every_cell = Transcripts(
            frames=hidden.new_full((batch,), time, dtype=torch.int32),
            sizes=hidden.new_full((batch,), states - 1, dtype=torch.int32),
            labels=hidden.new_zeros(batch, states, dtype=torch.int32),
        )
        cells = torch.arange(batch * time * states, device=hidden.device)
        factors = hidden.new_empty(len(cells), width)
        _, backend = current("linear_rnnt_loss", hidden)
        backend.joiner_rows(JoinerCells(joiner, every_cell, cells), factors)
        return factors.view(hidden.shape) != 0


class JointProjection(Projection):
    """`F.linear(joining.hidden(input, predictor), weight, bias)`, where `input` is the encoder's.

    It always copies the weight, which is small beside a joiner's logits. Those then stay valid
    whatever becomes of the model, so they can be put off in evaluation too.
    """

    def __init__(
        self,
        encoder: Tensor,
        predictor: Tensor,
        joining: Joining,
        weight: Tensor,
        bias: Tensor | None,
    ) -> None:
        self.predictor = predictor.clone(memory_format=torch.contiguous_format)
        self.joining = joining
        super().__init__(encoder, weight, bias, borrowed=True)

    def rows(self) -> Tensor:
        return self.joining.hidden(self.input, self.predictor)

    def has_plain_rows(self) -> bool:
        return False

    def shape_of_rows(self) -> tuple[int, ...]:
        return (*self.input.shape[:2], self.predictor.shape[1])
