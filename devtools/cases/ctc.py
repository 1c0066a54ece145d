"""CTC inputs and float64 oracles, for the tests and the benchmarks."""

import itertools
import os
from dataclasses import dataclass, replace

import torch

import fastctc
from fastctc._core.op import TABLE

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
UNIT_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}
torch_ctc = TABLE["ctc_loss"].plain


@dataclass
class Case:
    x: torch.Tensor  # (T, B, V)
    targets: torch.Tensor
    input_lengths: torch.Tensor
    target_lengths: torch.Tensor

    def __iter__(self):
        return iter((self.x, self.targets, self.input_lengths, self.target_lengths))

    def to(self, device):
        return Case(*(tensor.to(device) for tensor in self))

    def with_x(self, x):
        return replace(self, x=x)

    def normalised(self):
        return self.with_x(self.x.float().log_softmax(-1).to(self.x.dtype))

    def concatenated(self):
        used = torch.arange(self.targets.shape[1]) < self.target_lengths[:, None]
        return replace(self, targets=self.targets[used])

    def padding(self):
        return torch.arange(len(self.x))[:, None] >= self.input_lengths

    def poisoned(self):
        """With NaN in the padding frames, and wild labels in the padding of the targets."""
        unused = torch.arange(self.targets.shape[1]) >= self.target_lengths[:, None]
        x = self.x.masked_fill(self.padding()[..., None], torch.nan)
        return replace(self, x=x, targets=self.targets.masked_fill(unused, -(10**12)))


def make_case(batch, time, width, size, *, ragged=True, blank=0, dtype=torch.float32, seed=0):
    """N(0, 1) logits. The first sample has the full lengths, and so have all unless `ragged`."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(time, batch, width, generator=generator).to(dtype)
    targets = (torch.randint(1, max(width, 2), (batch, size), generator=generator) + blank) % width
    frames, sizes = torch.full((batch,), time), torch.full((batch,), size)
    if ragged:
        frames[1:] = torch.randint(time * 3 // 4, time + 1, (batch,), generator=generator)[1:]
        sizes[1:] = torch.randint(size // 2, size + 1, (batch,), generator=generator)[1:]
    return Case(x, targets, frames, sizes)


def by_hand(x, targets, frames=None):
    """A case from a list of targets."""
    rows = [torch.tensor(target, dtype=torch.int64) for target in targets]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    frames = torch.tensor(frames or [len(x)] * len(rows))
    return Case(x, padded, frames, torch.tensor([len(row) for row in rows]))


def run(case, device="cpu", *, upstream=None, op=fastctc.ctc_loss, **options):
    """The loss and gradient, on the CPU."""
    x, *rest = case.to(device)
    x = x.detach().requires_grad_()
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    loss = op(x, *rest, **options)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    (grad,) = torch.autograd.grad(loss, x, upstream)
    return loss.detach().cpu(), grad.cpu()


def expected(case, **options):
    """What torch gives in float64."""
    return run(case.with_x(case.x.double()), op=torch_ctc, **options)


def sum_over_paths(log_probs, target, blank=0):
    """One sample's loss from the definition: every path of `(T, V)` that collapses to `target`."""
    time, width = log_probs.shape
    paths = [
        path
        for path in itertools.product(range(width), repeat=time)
        if [label for label, _ in itertools.groupby(path) if label != blank] == list(target)
    ]
    return -log_probs[torch.arange(time), torch.tensor(paths)].sum(1).logsumexp(0)


def relative_error(actual, wanted):
    return float((actual.double() - wanted).norm() / wanted.norm())


def assert_matches(actual, wanted, *, tolerance=2e-6, roundings=1):
    """Compares (loss, gradient) with float64's: the gradient by its norm and its largest error.

    A half-precision gradient may be off by `roundings` roundings in each entry.
    """
    (loss, grad), (true_loss, true_grad) = actual, wanted
    torch.testing.assert_close(loss.double(), true_loss, rtol=tolerance, atol=1e-6, equal_nan=True)
    assert torch.equal(grad.isnan(), true_grad.isnan())
    error, true_grad = (grad.double() - true_grad).nan_to_num().abs(), true_grad.nan_to_num()
    if grad.dtype in UNIT_ROUNDOFF:
        size = true_grad.abs().clamp(min=torch.finfo(grad.dtype).tiny)
        error = (error - roundings * UNIT_ROUNDOFF[grad.dtype] * size).clamp(min=0)
    if grad.numel():
        assert error.norm() <= tolerance * true_grad.norm() + 1e-12
        assert error.max() <= 2 * tolerance * true_grad.abs().max() + 1e-12


def is_interpreted():
    """Whether the ops now run in Triton's interpreter, which is slow."""
    return INTERPRETED and fastctc.backends.requested_backend() == "triton"


def bfloat16_roundings():
    """Triton's interpreter truncates to bfloat16 where a GPU rounds, which doubles the error."""
    return 2 if is_interpreted() else 1
