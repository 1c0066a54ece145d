"""`linear_distillation_loss` beside float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.distillation import (
    expected_head,
    in_float64,
    plain_linear_distillation,
    run_head,
)
from devtools.cases.tokens import assert_all_close, assert_as_accurate, make_layer, make_tokens

SHAPE = (3, 11)
CLASSES = 75
CURVES = dict(logit_scale=-0.7, softcap=2.5, teacher_logit_scale=1.5, teacher_softcap=4.0)


def teachers_layer(dtype=torch.float32, shape=SHAPE):
    layer = make_layer(shape, 10, CLASSES, dtype, spread=2, seed=5)
    return dict(zip(("teacher_input", "teacher_weight", "teacher_bias"), layer, strict=True))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("curves", [{}, CURVES], ids=["plain", "capped"])
def test_every_option_across_chunks(device, chunk_rows, beta, reduction, curves):
    chunk_rows(8)
    layer = make_layer(SHAPE, 6, CLASSES, spread=2)
    target, options = make_tokens(SHAPE, CLASSES, "mask", "token_weight")
    options |= teachers_layer() | curves | dict(target=target, hard_weight=0.25, temperature=1.3)
    options |= dict(beta=beta, reduction=reduction)
    if reduction == "none":
        options["upstream"] = torch.randn(SHAPE) * (torch.rand(SHAPE) < 0.8)
    wanted = expected_head(layer, **options)
    layer[0][~options["mask"]] = math.nan
    options["teacher_input"][~options["mask"]] = math.nan
    assert_all_close(run_head(layer, device, **options), wanted)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("sliced", [False, True])
def test_a_teacher_that_is_given_as_logits(device, chunk_rows, masked, sliced):
    chunk_rows(8)
    layer = make_layer(SHAPE, 6, CLASSES)
    logits = torch.randn(3, 12, CLASSES + 5).bfloat16()[:, :-1, :CLASSES]
    options = dict(teacher_input=logits if sliced else logits.contiguous(), teacher_softcap=2.0)
    options |= dict(mask=torch.rand(SHAPE) < 0.6) if masked else {}
    assert_all_close(run_head(layer, device, **options), expected_head(layer, **options))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_the_unfused_ops(half_products, beta, dtype):
    """With so many tokens, the gradient by the logits would underflow in float16."""
    layer = make_layer((40,), 16, CLASSES, dtype)
    options = teachers_layer(dtype, (40,)) | dict(beta=beta, normalizer=4_000.0, upstream=1024.0)
    unfused = run_head(layer, op=plain_linear_distillation, **options)
    wanted = expected_head(layer, **options)
    found = run_head(layer, **options)
    assert_all_close(found[:1], wanted[:1], 2e-3)
    assert_as_accurate(found[1:], unfused[1:], wanted[1:], factor=2)


def test_a_teacher_in_another_dtype_and_autocast():
    layer = make_layer(SHAPE, 6, CLASSES)
    options = teachers_layer(torch.bfloat16)
    wanted = expected_head(layer, **options)
    assert_all_close(run_head(layer, **options), wanted, 1e-2)
    with torch.autocast("cpu"):
        assert_all_close(run_head(layer, **options), wanted, 2e-2)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("reduction", "products"), [("mean", (3, 1)), ("none", (4, 2))])
def test_its_products(skipping, beta, reduction, products):
    mask = torch.arange(33).view(SHAPE) < 20
    options = teachers_layer() | dict(beta=beta, reduction=reduction, mask=mask)
    with FlopCounterMode(display=False) as counter:
        run_head(make_layer(SHAPE, 6, CLASSES), **options)
    assert counter.get_total_flops() == 2 * 20 * CLASSES * (products[0] * 6 + products[1] * 10)


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize(("hard_weight", "temperature"), [(0, 2), (0.5, 1), (0.5, 2)])
def test_the_students_statistics(device, chunk_rows, has_target, hard_weight, temperature):
    chunk_rows(8)
    x, weight, _ = make_layer(SHAPE, 6, CLASSES)
    target, options = make_tokens(SHAPE, CLASSES, "mask", "softcap")
    options |= teachers_layer() | dict(temperature=temperature, return_stats=True)
    options |= dict(target=target, hard_weight=hard_weight) if has_target else {}
    wanted, exact = plain_linear_distillation(x.double(), weight.double(), **in_float64(options))

    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    weight = weight.to(device).requires_grad_()
    loss, stats = fastctc.linear_distillation_loss(x.to(device), weight, **options)
    assert (stats.log_probs is not None) == (exact.log_probs is not None) == has_target
    assert not stats.entropy.requires_grad
    found = [tensor.detach().cpu() for tensor in (loss, *stats) if tensor is not None]
    assert_all_close(found, [tensor.double() for tensor in (wanted, *exact) if tensor is not None])


@pytest.mark.parametrize("shape", [(0,), (), (4,)])
def test_no_tokens_one_token_and_none_that_counts(device, shape):
    layer = make_layer(shape, 6, CLASSES)
    options = teachers_layer(shape=shape) | dict(mask=torch.full(shape, shape == ()))
    found = run_head(layer, device, **options)
    if shape:
        assert not any(tensor.any() for tensor in found)
    else:
        assert_all_close(found, expected_head(layer, **options))


@pytest.mark.parametrize("hooked", [False, True])
def test_the_module(hooked, calls):
    settings = CURVES | dict(beta=0.5, temperature=2.0, hard_weight=0.2)
    module = fastctc.LinearDistillationLoss(6, CLASSES, bias=True, **settings)
    if hooked:
        module.linear.register_forward_hook(lambda *_: None)
    x = torch.randn(*SHAPE, 6)
    target, options = make_tokens(SHAPE, CLASSES, "mask", "token_weight", "normalizer")
    options |= teachers_layer() | dict(target=target, return_stats=True)
    loss, stats = module(x, **options)
    assert "divergence" in {name for _, name in calls}
    wanted, exact = plain_linear_distillation(
        x, module.linear.weight, linear_bias=module.linear.bias, **options, **settings
    )
    torch.testing.assert_close((loss, *stats), (wanted, *exact))
    assert list(module.state_dict()) == ["linear.weight", "linear.bias"]


def test_the_teacher_is_a_constant():
    teacher = {name: tensor.requires_grad_() for name, tensor in teachers_layer().items()}
    x, weight, _ = make_layer(SHAPE, 6, CLASSES)
    fastctc.linear_distillation_loss(x, weight.requires_grad_(), **teacher).backward()
    assert all(tensor.grad is None for tensor in teacher.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(teacher_weight=torch.ones(80, 10), teacher_bias=None), "has 80 classes.* a slice"),
        (dict(teacher_weight=torch.ones(CLASSES, 9)), r"teacher_weight must have shape \(V, D\)"),
        (dict(teacher_input=torch.ones(3, 10, 10)), "must have the tokens of input"),
        (dict(teacher_weight=None), "teacher_bias needs teacher_weight"),
        (dict(teacher_weight=None, teacher_bias=None), "without teacher_weight, teacher_input"),
        (dict(teacher_softcap=0), "teacher_softcap must be positive"),
        (teachers_layer(torch.float64), "teacher_input is float64"),
    ],
)
def test_bad_arguments(changes, message):
    x, weight, _ = make_layer(SHAPE, 6, CLASSES)
    with pytest.raises((ValueError, TypeError), match=message):
        fastctc.linear_distillation_loss(x, weight, **teachers_layer() | changes)


def test_it_is_the_divergence_that_torch_has():
    x, weight, _ = make_layer((9,), 6, CLASSES)
    teacher = torch.randn(9, CLASSES)
    log_q = F.linear(x, weight).log_softmax(1)
    wanted = F.kl_div(log_q, teacher.softmax(1), reduction="batchmean")
    torch.testing.assert_close(fastctc.linear_distillation_loss(x, weight, teacher), wanted)
