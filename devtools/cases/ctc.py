"""CTC inputs and float64 oracles, and the measures of error that the other families share."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

import fastctc
from fastctc._core.op import TABLE, AutogradOp

Device: TypeAlias = torch.device | str

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
UNIT_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}


def plain_op(name: str) -> Callable[..., Any]:
    """What one of our ops is in plain PyTorch."""
    op = TABLE[name]
    assert isinstance(op, AutogradOp)
    return op.plain


torch_ctc = plain_op("ctc_loss")


@dataclass
class Case:
    x: Tensor  # (T, B, V)
    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.x, self.targets, self.input_lengths, self.target_lengths))

    def to(self, device: Device) -> "Case":
        return Case(*(tensor.to(device) for tensor in self))

    def with_x(self, x: Tensor) -> "Case":
        return replace(self, x=x)

    def normalised(self) -> "Case":
        return self.with_x(self.x.float().log_softmax(-1).to(self.x.dtype))

    def concatenated(self) -> "Case":
        return replace(self, targets=self.targets[~self._target_padding()])

    def padding(self) -> Tensor:
        return torch.arange(len(self.x))[:, None] >= self.input_lengths

    def _target_padding(self) -> Tensor:
        return torch.arange(self.targets.shape[1]) >= self.target_lengths[:, None]

    def poisoned(self) -> "Case":
        """With NaN in the padding frames, and wild labels in the padding of the targets."""
        x = self.x.masked_fill(self.padding()[..., None], torch.nan)
        targets = self.targets.masked_fill(self._target_padding(), -(10**12))
        return replace(self, x=x, targets=targets)


def make_case(
    batch: int,
    time: int,
    width: int,
    size: int,
    *,
    ragged: bool = True,
    blank: int = 0,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Case:
    """N(0, 1) logits. The first sample has the full lengths, and so have all unless `ragged`."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(time, batch, width, generator=generator).to(dtype)
    labels = torch.randint(1, max(width, 2), (batch, size), generator=generator)
    frames = torch.full((batch,), time)
    sizes = torch.full((batch,), size)
    if ragged:
        frames[1:] = torch.randint(time * 3 // 4, time + 1, (batch,), generator=generator)[1:]
        sizes[1:] = torch.randint(size // 2, size + 1, (batch,), generator=generator)[1:]
    return Case(x, (labels + blank) % width, frames, sizes)


def by_hand(
    x: Tensor, targets: Iterable[Sequence[int]], frames: Sequence[int] | None = None
) -> Case:
    """A case from a list of targets."""
    rows = [torch.tensor(target, dtype=torch.int64) for target in targets]
    return Case(
        x,
        targets=torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
        input_lengths=torch.tensor(frames or [len(x)] * len(rows)),
        target_lengths=torch.tensor([len(row) for row in rows]),
    )


def options_on(device: Device, options: Mapping[str, object]) -> dict[str, object]:
    """The options, with those that are tensors moved to the device."""
    return {
        name: value.to(device) if isinstance(value, Tensor) else value
        for name, value in options.items()
    }


def run(
    case: Case,
    device: Device = "cpu",
    *,
    upstream: Tensor | None = None,
    op: Callable[..., Tensor] = fastctc.ctc_loss,
    **options: object,
) -> tuple[Tensor, Tensor]:
    """The loss and gradient, on the CPU."""
    x, *labels = case.to(device)
    x = x.detach().requires_grad_()
    loss = op(x, *labels, **options_on(device, options))
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    (grad,) = torch.autograd.grad(loss, x, upstream)
    return loss.detach().cpu(), grad.cpu()


def expected(case: Case, **options: Any) -> tuple[Tensor, Tensor]:
    """What torch gives in float64."""
    return run(case.with_x(case.x.double()), op=torch_ctc, **options)


def collapse(path: Iterable[int], blank: int = 0) -> list[int]:
    """The labels that a path spells."""
    return [label for label, _ in itertools.groupby(path) if label != blank]


def sum_over_paths(log_probs: Tensor, target: Sequence[int], blank: int = 0) -> Tensor:
    """One sample's loss from the definition: every path of `(T, V)` that collapses to `target`."""
    time, width = log_probs.shape
    every_path = itertools.product(range(width), repeat=time)
    paths = [path for path in every_path if collapse(path, blank) == list(target)]
    return -log_probs[torch.arange(time), torch.tensor(paths)].sum(1).logsumexp(0)


def relative_error(actual: Tensor, wanted: Tensor) -> float:
    return float((actual.double() - wanted).norm() / wanted.norm())


def beyond_rounding(error: Tensor, exact: Tensor, dtype: torch.dtype, roundings: float) -> Tensor:
    """What is left of each entry's error after that many roundings, if `dtype` is a half."""
    if dtype not in UNIT_ROUNDOFF:
        return error
    size = exact.abs().clamp(min=torch.finfo(dtype).tiny)
    return (error - roundings * UNIT_ROUNDOFF[dtype] * size).clamp(min=0)


def assert_matches(
    actual: Sequence[Tensor],
    wanted: Sequence[Tensor],
    *,
    tolerance: float = 2e-6,
    roundings: float = 1,
) -> None:
    """Compares (loss, gradient) with float64's: the gradient by its norm and its largest error.

    A half-precision gradient may be off by `roundings` roundings in each entry.
    """
    loss, grad = actual
    true_loss, true_grad = wanted
    torch.testing.assert_close(loss.double(), true_loss, rtol=tolerance, atol=1e-6, equal_nan=True)
    assert torch.equal(grad.isnan(), true_grad.isnan())
    error = (grad.double() - true_grad).nan_to_num().abs()
    true_grad = true_grad.nan_to_num()
    error = beyond_rounding(error, true_grad, grad.dtype, roundings)
    if grad.numel():
        assert error.norm() <= tolerance * true_grad.norm() + 1e-12
        assert error.max() <= 2 * tolerance * true_grad.abs().max() + 1e-12


def is_interpreted() -> bool:
    """Whether the ops now run in Triton's interpreter, which is slow."""
    return INTERPRETED and fastctc.backends.requested_backend() == "triton"


def bfloat16_roundings() -> int:
    """Triton's interpreter truncates to bfloat16 where a GPU rounds, which doubles the error."""
    return 2 if is_interpreted() else 1
