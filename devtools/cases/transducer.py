"""Transducers' inputs and float64 oracles, for the tests and the benchmarks."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from devtools.cases.ctc import Device, plain_op
from devtools.cases.tokens import differentiate
from fastctc._core.op import Arguments
from fastctc._ops.transducer.cell_layer import CellLayer
from fastctc._ops.transducer.plain import plain_joiner
from fastctc._primitives.dropout import draws, dropout_rule

# The encoder, the predictor, the weight and the bias.
Joiner: TypeAlias = Sequence[Tensor]

PARAKEET_DURATIONS = (0, 1, 2, 3, 4)
plain_rnnt = plain_op("rnnt_loss")


def make_labels(
    batch: int, time: int, longest: int, tokens: int, ragged: bool = True, seed: int = 0
) -> Arguments:
    """The blank is the last token, and the one before it is in no transcript."""
    generator = torch.Generator().manual_seed(seed)
    shorter = torch.arange(batch) * ragged
    return dict(
        targets=torch.randint(max(tokens - 2, 1), (batch, longest), generator=generator),
        input_lengths=(time - shorter * math.ceil(time / 8)).clamp(min=1),
        target_lengths=(longest - shorter * math.ceil(longest / 6)).clamp(min=0),
    )


def untrained_joiner(
    batch: int,
    time: int,
    longest: int,
    width: int,
    classes: int,
    durations: Sequence[int] = (),
    *,
    spread: float = 1.0,
    ragged: bool = True,
    seed: int = 0,
) -> tuple[Joiner, Arguments]:
    """Random tensors whose logits have a deviation of about `spread`, and their labels."""
    generator = torch.Generator().manual_seed(seed + 1)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    joiner = [
        normal(batch, time, width),
        normal(batch, longest + 1, width),
        normal(classes, width) * spread / width**0.5,
        normal(classes) * spread * 0.3,
    ]
    labels = make_labels(batch, time, longest, classes - len(durations), ragged, seed)
    return joiner, labels | dict(durations=tuple(durations))


def banded_joiner(
    batch: int,
    time: int,
    longest: int,
    width: int,
    classes: int,
    durations: Sequence[int] = (),
    *,
    steepness: float = 12.0,
    ragged: bool = True,
    seed: int = 0,
) -> tuple[Joiner, Arguments]:
    """A ReLU joiner that behaves like a trained one: it knows the next label, and emits it when it
    is due. With the default `steepness`, its band of paths is about as wide as Parakeet's.

    Channel 0 says by how many labels a cell is ahead of the diagonal, and channel 1 by how many it
    is behind. The others spell the next label.
    """
    (encoder, predictor, weight, bias), labels = untrained_joiner(
        batch, time, longest, width, classes, durations, ragged=ragged, seed=seed
    )
    certainty = math.log(classes) + 4
    weight = weight.sign() / width**0.5
    is_positive = weight[F.pad(labels["targets"], (0, 1))] > 0
    predictor = 0.1 * predictor + is_positive * 2 * certainty / width**0.5
    encoder *= 0.1

    pace = labels["target_lengths"] / labels["input_lengths"]
    due = (torch.arange(time) + 1) * pace[:, None] - 0.5
    signs = torch.tensor([1.0, -1.0])
    encoder[..., :2] = -due[..., None] * signs
    predictor[..., :2] = torch.arange(longest + 1)[:, None] * signs
    blank = classes - len(durations) - 1
    weight[:, :2] = 0
    weight[blank] = 0
    weight[blank, :2] = steepness * signs
    bias[blank] = certainty
    return [encoder, predictor, weight, bias], labels


def parakeet_joiner(folder: Path, transcripts: str, as_tdt: bool) -> tuple[Joiner, Arguments]:
    """From `transducer/parakeet-tdt.safetensors` in the test data. `transcripts` is "own" for the
    model's, or "lower" for the corpus's."""
    from safetensors.torch import load_file

    data = load_file(folder / "transducer" / "parakeet-tdt.safetensors")
    classes = slice(None if as_tdt else -len(PARAKEET_DURATIONS))
    predictor = data[f"{transcripts}.predictor"]
    joiner = [data["encoder"], predictor, data["weight"][classes], data["bias"][classes]]
    labels = dict(
        targets=data[f"{transcripts}.targets"],
        input_lengths=data["input_lengths"],
        target_lengths=data[f"{transcripts}.target_lengths"],
        durations=PARAKEET_DURATIONS if as_tdt else (),
    )
    return [tensor.float() for tensor in joiner], labels


def one_sample(joiner: Joiner, labels: Arguments, sample: int) -> tuple[Joiner, Arguments]:
    """As a batch of one, without its padding."""
    encoder, predictor, *layer = joiner
    frames = int(labels["input_lengths"][sample])
    size = int(labels["target_lengths"][sample])
    cut = [encoder[None, sample, :frames], predictor[None, sample, : size + 1], *layer]
    return cut, labels | dict(
        targets=labels["targets"][None, sample, :size],
        input_lengths=torch.tensor([frames]),
        target_lengths=torch.tensor([size]),
    )


def count_cells(labels: Arguments) -> int:
    return int((labels["input_lengths"] * (labels["target_lengths"] + 1)).sum())


def fused(encoder: Tensor, predictor: Tensor, weight: Tensor, *bias: Tensor, **rest: Any) -> Tensor:
    linear_bias = bias[0] if bias else None
    return fastctc.linear_rnnt_loss(encoder, predictor, weight, linear_bias=linear_bias, **rest)


def joint_logits(
    encoder: Tensor,
    predictor: Tensor,
    *layer: Tensor,
    activation: str | None = "relu",
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """With dropout, it drops the elements that `fused` does with that `seed`."""
    hidden = plain_joiner(encoder, predictor, activation, dropout=0.0)
    if seed is not None:
        rule = dropout_rule(dropout)
        is_kept = draws(seed, hidden.flatten(1, 2).shape).view(hidden.shape) >= rule.threshold
        hidden = hidden * is_kept * rule.kept_scale
    return F.linear(hidden, *layer)


def unfused(*joiner: Tensor, input_lengths: Tensor, **rest: Any) -> Tensor:
    """In plain PyTorch, over all cells. It takes the arguments of `fused`, and a `seed`."""
    of_joiner = {name: rest.pop(name) for name in ("activation", "dropout", "seed") if name in rest}
    logits = joint_logits(*joiner, **of_joiner)
    loss: Tensor = plain_rnnt(logits, logit_lengths=input_lengths, **rest)
    return loss


def next_seed(device: Device = "cpu") -> Tensor:
    """The one that the next call with dropout will draw. It seeds torch."""
    torch.manual_seed(0)
    seed = torch.randint(1 << 62, (), device=device)
    torch.manual_seed(0)
    return seed.cpu()


def run_joiner(joiner: Joiner, device: Device = "cpu", **options: Any) -> list[Tensor]:
    return differentiate(fused, joiner, device, **options)


def expected_joiner(joiner: Joiner, **options: Any) -> list[Tensor]:
    return differentiate(unfused, [tensor.double() for tensor in joiner], **options)


@dataclass
class Work:
    """The cells, as in `CellRows`, in which one call computed the whole vocabulary."""

    rounds: list[Tensor] = field(default_factory=list)
    backward: list[Tensor] = field(default_factory=list)

    def forward_cells(self) -> int:
        return sum(map(len, self.rounds))

    def backward_cells(self) -> int:
        return sum(map(len, self.backward))


def as_mask(cells: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    mask = torch.zeros(math.prod(shape), dtype=torch.bool)
    for some in cells:
        mask[some] = True
    return mask.view(*shape)


@contextlib.contextmanager
def recording_work() -> Iterator[Work]:
    work = Work()

    def recorded(method: str, record: list[Tensor]) -> Any:
        real = getattr(CellLayer, method)

        def call(layer: CellLayer, cells: Tensor, *rest: object) -> object:
            record.append(cells.cpu())
            return real(layer, cells, *rest)

        return mock.patch.object(CellLayer, method, call)

    with recorded("write_scores", work.rounds), recorded("gradients", work.backward):
        yield work
