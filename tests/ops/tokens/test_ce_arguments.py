"""The forms of the cross-entropy ops' arguments, their errors, and the modules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastctc
from devtools.cases.tokens import (
    assert_all_close,
    differentiate,
    make_tokens,
    torch_ce,
    torch_linear_ce,
)
from fastctc.autograd import CrossEntropyFunction, LinearCrossEntropyFunction

X, WEIGHT, TARGET = torch.randn(2, 3, 5), torch.eye(5), torch.tensor([[0, 1, 2], [3, 4, -100]])


def plain(x=X, target=TARGET, **options):
    return fastctc.cross_entropy(x, target, dim=-1, **options)


def linear(x=X, target=TARGET, **options):
    return fastctc.linear_cross_entropy(x, WEIGHT, target, **options)


both_ops = pytest.mark.parametrize("op", [plain, linear])


@both_ops
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(x=[1.0]), TypeError, "input must be a tensor"),
        (dict(x=X.long()), TypeError, "input must be float32, .* not torch.int64"),
        (dict(target=TARGET.tolist()), TypeError, "target must be a tensor"),
        (dict(target=TARGET.float()), TypeError, "target must hold class indices"),
        (
            dict(target=TARGET[:, 1:]),
            ValueError,
            r"target must have shape \(2, 3\), .* not \(2, 2\)",
        ),
        (dict(target=TARGET + 1), ValueError, r"target is 5 at index \(1, 1\), .* classes 0 to 4"),
        (dict(ignore_index=-1), ValueError, r"target is -100 at index \(1, 2\), .* is -1"),
        (dict(ignore_index=0.5), TypeError, "ignore_index must be an integer"),
        (dict(ignore_index=2**63), ValueError, "ignore_index is .* does not fit"),
        (dict(weight=torch.ones(4)), ValueError, r"weight must .* shape \(5,\), not \(4,\)"),
        (dict(weight=torch.ones(2, 3)), ValueError, "per-token weights go in token_weight"),
        (dict(weight=torch.ones(5).requires_grad_()), ValueError, "^weight requires grad"),
        (
            dict(token_weight=torch.ones(6)),
            ValueError,
            r"token_weight must .* \(2, 3\), not \(6,\)",
        ),
        (dict(token_weight=X[..., 0].requires_grad_()), ValueError, "token_weight requires grad"),
        (dict(mask=torch.ones(2, 1)), ValueError, r"mask must .* \(2, 3\), not \(2, 1\)"),
        (dict(mask=torch.ones(2, 3, device="meta")), ValueError, "mask is on the meta device"),
        (dict(reduction="avg"), ValueError, "reduction must be .* not 'avg'"),
        (dict(reduction="none", normalizer=2), ValueError, "normalizer needs reduction"),
        (dict(normalizer=torch.ones(1)), ValueError, "normalizer must be a number or a 0-d"),
        (dict(label_smoothing=1.5), ValueError, "label_smoothing must be between 0 and 1, not 1.5"),
        (dict(label_smoothing=None), TypeError, "label_smoothing must be a number"),
        (dict(z_loss=-1e-4), ValueError, "z_loss must not be negative"),
        (dict(z_loss=float("nan")), ValueError, "z_loss must be finite"),
        (dict(softcap=1e-50), ValueError, "softcap must be positive, or None"),
        (dict(softcap=0), ValueError, "softcap must be positive, or None"),
    ],
)
def test_errors_name_the_argument(op, change, error, message):
    with pytest.raises(error, match=message):
        op(**change)


def test_a_target_out_of_range_is_an_error_on_every_backend(device):
    with pytest.raises(ValueError, match="target is 100000000 at index 1, but input has classes"):
        fastctc.cross_entropy(X[0].to(device), torch.tensor([1, 10**8, -5]))


def test_logits_with_the_classes_last_suggest_dim():
    with pytest.raises(ValueError, match=r"target must have shape \(2, 5\), .* pass dim=-1"):
        fastctc.cross_entropy(X, TARGET)
    with pytest.raises(ValueError, match="dim is 3, but input has shape"):
        fastctc.cross_entropy(X, TARGET, dim=3)
    with pytest.raises(ValueError, match=r"between 1 and .* classes"):
        plain(X[..., :0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, WEIGHT[:, :4], TARGET), ValueError, r"linear_weight must have shape \(V, D\)"),
        ((X, WEIGHT.half(), TARGET), TypeError, "linear_weight is torch.float16, but input is"),
        ((X, WEIGHT, TARGET, torch.ones(4)), ValueError, r"linear_bias must have shape \(5,\)"),
        ((X, WEIGHT, TARGET, None, torch.ones(4)), ValueError, r"^weight must .* \(5,\)"),
    ],
)
def test_the_functions_make_the_same_checks(arguments, error, message):
    with pytest.raises(error, match=message):
        LinearCrossEntropyFunction.apply(*arguments)
    with pytest.raises(ValueError, match="target is 7"):
        CrossEntropyFunction.apply(X[0], torch.tensor([7, 0, 0]))


@both_ops
def test_other_dtypes_of_targets_masks_and_weights(op):
    target, mask = TARGET.clamp(min=0), TARGET % 2 == 0
    wanted = torch_ce(X, target, dim=-1, mask=mask, token_weight=target + 1)
    for dtype in (torch.uint8, torch.int32):
        loss = op(target=target.to(dtype), mask=mask.to(dtype), token_weight=target.to(dtype) + 1)
        torch.testing.assert_close(loss, wanted)
    torch.testing.assert_close(op(mask=mask.half(), ignore_index=None), op(mask=mask))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op", [fastctc.cross_entropy, CrossEntropyFunction.apply])
def test_probabilities_as_targets(op, reduction):
    inputs, weight = [torch.randn(4, 5, 3), torch.rand(4, 5, 3)], torch.rand(5)
    options = dict(weight=weight.double(), reduction=reduction, label_smoothing=0.1)
    wanted = differentiate(F.cross_entropy, [t.double() for t in inputs], **options)
    if op is fastctc.cross_entropy:
        assert_all_close(differentiate(op, inputs, **options), wanted)
    else:
        assert_all_close(
            differentiate(lambda *t: op(*t, weight, -100, reduction, 0.1), inputs), wanted
        )


def test_one_hot_probabilities_take_our_options_too():
    target, options = make_tokens((20,), 5, "mask", "token_weight", "z_loss", "softcap")
    x, target = torch.randn(20, 5), target.clamp(min=0)
    wanted = differentiate(torch_ce, [x.double()], target=target, **options)
    x[~options["mask"]] = torch.nan
    options["target"] = F.one_hot(target, 5).float()
    assert_all_close(differentiate(fastctc.cross_entropy, [x], **options), wanted)
    nothing = differentiate(fastctc.cross_entropy, [x], **options, normalizer=0)
    assert not any(result.any() for result in nothing)


def test_total_weight():
    target, options = make_tokens((4, 9), 5, "weight", "token_weight", "mask")
    counts = (target != -100) & options["mask"]
    wanted = (options["token_weight"] * options["weight"][target.clamp(min=0)])[counts].sum()
    options["token_weight"][~counts] = torch.nan
    torch.testing.assert_close(
        fastctc.total_weight(target.where(options["mask"], 99), **options), wanted
    )
    assert fastctc.total_weight(target).dtype == torch.float32
    assert fastctc.total_weight(target, ignore_index=3) == (target != 3).sum()
    assert fastctc.total_weight(target, weight=torch.ones(5).double()).dtype == torch.float64
    assert fastctc.total_weight(target[:0], weight=torch.ones(5)) == 0
    with pytest.raises(ValueError, match=r"target is 4 .* weight has classes 0 to 3"):
        fastctc.total_weight(TARGET, weight=torch.ones(4))


def test_without_a_process_group_the_normalizer_is_its_argument():
    total = torch.tensor(0.25)
    assert fastctc.global_normalizer(total) is total
    assert fastctc.global_normalizer(0) == 0
    with pytest.raises(ValueError, match="local_total must be a number or 0-d tensor"):
        fastctc.global_normalizer(torch.ones(2))


def test_the_module_takes_torchs_arguments():
    arguments = (torch.rand(5), None, 4, None, "sum", 0.1)
    ours, theirs = fastctc.CrossEntropyLoss(*arguments), nn.CrossEntropyLoss(*arguments)
    ours.load_state_dict(theirs.state_dict())
    x, target = X.transpose(1, 2), TARGET.clamp(min=0)
    torch.testing.assert_close(ours(x, target), theirs(x, target))
    options, by_call = dict(dim=-1, z_loss=0.1, softcap=2.0), dict(mask=TARGET > 0, normalizer=3)
    loss = fastctc.CrossEntropyLoss(**options)(X, TARGET, **by_call)
    torch.testing.assert_close(loss, torch_ce(X, TARGET, **options, **by_call))


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="this torch has none")
@pytest.mark.parametrize("out_features", [(), (2, 3)])
def test_the_linear_module_agrees_with_torchs(out_features):
    options = dict(bias=True, weight=torch.rand(7), label_smoothing=0.1, out_features=out_features)
    theirs = nn.LinearCrossEntropyLoss(5, 7, **options)
    ours = fastctc.LinearCrossEntropyLoss(5, 7, **options)
    ours.load_state_dict(theirs.state_dict())
    for target in (torch.randint(7, (3, *out_features)), torch.rand(3, 7, *out_features)):
        torch.testing.assert_close(ours(X[0], target), theirs(X[0], target))


def test_the_linear_module_is_fused_unless_its_layer_has_an_adapter():
    options = dict(z_loss=0.1, softcap=2.0, logit_scale=0.5)
    module, weight = fastctc.LinearCrossEntropyLoss(5, 7, **options), torch.rand(2, 3)
    loss = module(X, TARGET, token_weight=weight)
    wanted = torch_linear_ce(X, module.linear.weight, TARGET, token_weight=weight, **options)
    torch.testing.assert_close(loss, wanted)
    assert "LinearCrossEntropy" in loss.grad_fn.name()

    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.extra(x)

    module.linear = Adapted(5, 7, bias=False)
    module.linear.extra = nn.Linear(5, 7, bias=False)
    wanted = torch_linear_ce(
        X, module.linear.weight + module.linear.extra.weight, TARGET, **options
    )
    grads = [
        torch.autograd.grad(v, module.linear.extra.weight) for v in (module(X, TARGET), wanted)
    ]
    torch.testing.assert_close(*grads)
