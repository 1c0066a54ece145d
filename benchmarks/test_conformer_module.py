"""Two of transformers' Conformer convolution modules, patched beside stock, on a padded batch."""

import copy
import functools
from collections.abc import Callable
from typing import TypeAlias

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn

import fastctc
from benchmarks.contenders import Step, products_ceiling
from benchmarks.measure import Figures, compare
from benchmarks.record import Record, Target
from devtools.cases.tokens import assert_all_close

transformers = pytest.importorskip("transformers")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
B = 4
T = 375
D = 512
ROUNDS = 75  # the products are most of both steps, and their time varies by more than the gain
Built: TypeAlias = tuple[nn.Module, Tensor, tuple[float, float]]  # with its mask, must and aim


def wav2vec2_bert(valid: Tensor) -> Built:
    config = transformers.Wav2Vec2BertConfig(hidden_size=D, conformer_conv_dropout=0.0)
    home = transformers.models.wav2vec2_bert.modeling_wav2vec2_bert
    return home.Wav2Vec2BertConvolutionModule(config), valid, (1.5, 1.9)


def parakeet(valid: Tensor) -> Built:
    config = transformers.ParakeetEncoderConfig(hidden_size=D)
    module = transformers.models.parakeet.modeling_parakeet.ParakeetEncoderConvolutionModule(config)
    return module, valid[:, None, None] & valid[:, None, :, None], (1.25, 1.5)


@pytest.mark.parametrize("build", [wav2vec2_bert, parakeet])
def test_step(
    benchmark: BenchmarkFixture, report: Record, build: Callable[[Tensor], Built]
) -> None:
    lengths = torch.linspace(T, 0.8 * T, B, device=DEVICE)
    stock, mask, speed_ups = build(torch.arange(T, device=DEVICE) < lengths[:, None])
    patched = copy.deepcopy(stock.to(DEVICE))
    fastctc.patch(patched)
    x, upstream = torch.randn(2, B, T, D, device=DEVICE).unbind()

    def step(module: nn.Module) -> tuple[Tensor, ...]:
        y = module(x.requires_grad_(), mask)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], upstream)

    assert_all_close(step(patched)[:2], [v.double() for v in step(stock)[:2]], 2e-3)

    def verdict(seconds: Figures) -> list[Target]:
        bounds = speed_ups if DEVICE.type == "cpu" else (1,)
        return [
            Target("speed-up over stock", seconds["stock"] / seconds["patched"], *bounds),
            Target("time / the products'", seconds["patched"] / seconds["products"]),
        ]

    steps: dict[str, Step] = {
        "patched": functools.partial(step, patched),
        "stock": functools.partial(step, stock),
    }
    steps["products"] = products_ceiling(x.detach(), torch.randn(3 * D, D, device=DEVICE))
    title = f"conformer-module {build.__name__}"
    compare(benchmark, report, title, steps, DEVICE, verdict, rounds=ROUNDS)
