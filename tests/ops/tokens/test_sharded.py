"""The token losses on DTensors give one process's results. Each test runs this file's checks on
some ranks, which talk over gloo."""

import copy
import math
import os

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastctc
import ranks
from devtools.cases.tokens import assert_all_close, make_layer, make_tokens
from fastctc._linear import plan

SHAPE = (3, 7)
WIDTH = 6
CLASSES = 97  # which no number of ranks divides
WEIGHTS = ("weight", "token_weight", "mask")
OPTIONS = (*WEIGHTS, "label_smoothing", "z_loss", "softcap")
TRAINED = ("input", "linear_weight", "linear_bias")
BY_CLASS = ("linear_weight", "linear_bias", "teacher_weight", "teacher_bias")
LARGER_MESHES = ("tokens=2,classes=2", "classes=3", "tokens=3", "classes=2,more=2")


@pytest.mark.parametrize(
    "mesh",
    ["classes=2", *(pytest.param(each, marks=pytest.mark.release) for each in LARGER_MESHES)],
)
def test_on_a_mesh(tmp_path, mesh):
    size = math.prod(int(dim.partition("=")[2]) for dim in mesh.split(","))
    ranks.launch(__file__, tmp_path, size, MESH=mesh)


@pytest.mark.release
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_on_other_backends(tmp_path, backend):
    pytest.importorskip("triton")
    ranks.launch(
        __file__, tmp_path, MESH="classes=2", FASTCTC_BACKEND=backend, TRITON_INTERPRET="1"
    )


def cases():
    """Each op's name and its arguments."""
    torch.manual_seed(0)
    x, weight, bias = make_layer(SHAPE, WIDTH, CLASSES, spread=2)
    layer = dict(input=x, linear_weight=weight, linear_bias=bias)
    logits = dict(input=3 * torch.randn(*SHAPE, CLASSES), dim=-1)
    target, options = make_tokens(SHAPE, CLASSES, *OPTIONS)
    target[2] = -100  # the last rank that splits the tokens has none that counts
    probabilities = torch.randn(*SHAPE, CLASSES).softmax(-1)
    for reduction in ("mean", "none"):
        for targets in (target, probabilities):
            shared = dict(target=targets, reduction=reduction)
            yield "cross_entropy", logits | shared
            yield "cross_entropy", logits | shared | options
            yield "linear_cross_entropy", layer | shared
            yield "linear_cross_entropy", layer | shared | options | dict(logit_scale=-0.7)
    yield "cross_entropy", dict(input=logits["input"].mT.contiguous(), target=target)
    yield "cross_entropy", logits | dict(target=target, return_stats=True, inplace_backward=True)
    yield "linear_cross_entropy", layer | options | dict(target=target, return_stats=True)
    yield "linear_cross_entropy", layer | dict(target=target, reduction="sum", normalizer=2.5)

    several = torch.randint(CLASSES, (*SHAPE, 5)).masked_fill(torch.rand(*SHAPE, 5) < 0.2, -100)
    several[0, :, :2] = torch.tensor([0, 49])  # the first classes of two ranks
    for targets in (target, several):
        yield "linear_log_probs", layer | dict(target=targets)
        tempered = dict(entropy=True, softcap=2.5, temperature=0.8, mask=options["mask"])
        yield "linear_log_probs", layer | dict(target=targets) | tempered

    names = ("teacher_input", "teacher_weight", "teacher_bias")
    teacher = dict(zip(names, make_layer(SHAPE, 10, CLASSES, spread=2, seed=4), strict=True))
    hard = dict(
        target=target, hard_weight=0.3, temperature=1.5, token_weight=options["token_weight"]
    )
    for beta in (0, 0.3, 1):
        yield "linear_distillation_loss", layer | teacher | dict(beta=beta)
        yield (
            "linear_distillation_loss",
            layer | teacher | hard | dict(beta=beta, return_stats=True),
        )
    given = dict(teacher_input=logits["input"], reduction="none", teacher_softcap=3.0)
    yield "linear_distillation_loss", layer | given | hard
    close = logits["input"] + 1e-3 * torch.randn(*SHAPE, CLASSES)
    yield "distillation_loss", logits | dict(teacher=close, beta=0.5)

    # A padded vocabulary, whose last rank has no class with any probability.
    padded = layer | dict(linear_bias=bias.masked_fill(torch.arange(CLASSES) >= 49, -math.inf))
    early = dict(target=target.where(target < 49, 3))
    yield "linear_cross_entropy", padded | early
    yield "linear_log_probs", padded | early | dict(entropy=True)
    yield "linear_distillation_loss", padded | teacher | dict(teacher_bias=padded["linear_bias"])
    # A model that is sure of its targets.
    sure = logits["input"].scatter(2, target.clamp(min=0)[..., None], 28.0)
    yield "cross_entropy", dict(input=sure, target=target, dim=-1)


def distributed(op, arguments, mesh):
    """As tensor parallelism has them. The labels stay plain tensors, but for one case."""
    class_dim = arguments.get("dim", 1) % 3 if "linear" not in op else 2

    def placement(name, tensor, split):
        if split == "tokens":
            return Replicate() if name in BY_CLASS else Shard(0)
        if name in BY_CLASS:
            return Shard(0)
        has_classes = tensor.dim() == 3 and tensor.shape[class_dim] == CLASSES
        return Shard(class_dim) if has_classes else Replicate()

    def spread(name, value):
        if not torch.is_tensor(value) or name == "weight":
            return value
        if name in ("target", *WEIGHTS) and value.dim() < 3 and "return_stats" not in arguments:
            return value
        placements = [placement(name, value, split) for split in mesh.mesh_dim_names]
        return distribute_tensor(value, mesh, placements, src_data_rank=None)

    return {name: spread(name, value) for name, value in arguments.items()}


def step(op, arguments, wrap=lambda function: function):
    """All results and gradients, as they are."""
    arguments = copy.copy(arguments)
    leaves = []
    for name in filter(arguments.__contains__, TRAINED):
        arguments[name] = arguments[name].detach().clone().requires_grad_()
        leaves.append(arguments[name])
    results = wrap(getattr(fastctc, op))(**arguments)
    if not torch.is_tensor(results):
        results = results if op == "linear_log_probs" else (results[0], *results[1])
    results = [results] if torch.is_tensor(results) else [x for x in results if x is not None]
    trained = [x.full_tensor() if type(x) is DTensor else x for x in results if x.requires_grad]
    total = sum((x.flatten() * torch.arange(x.numel()).cos()).sum() for x in trained)
    return [*results, *torch.autograd.grad(total, leaves)]


def whole(tensors):
    assert all(isinstance(tensor, DTensor) for tensor in tensors)
    return [tensor.detach().full_tensor() for tensor in tensors]


def expected(op, arguments):
    exact = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in arguments.items()
    }
    with fastctc.use_backend("reference"):
        return [tensor.detach().double() for tensor in step(op, exact)]


def check_results(mesh):
    for index, (op, arguments) in enumerate(cases()):
        print(index, op, list(arguments), flush=True)
        given = distributed(op, arguments, mesh)
        found = step(op, given)
        assert_all_close(whole(found), expected(op, arguments), 1e-5)
        leaves = [given[name] for name in TRAINED if name in given]
        for leaf, gradient in zip(reversed(leaves), reversed(found), strict=False):
            assert gradient.placements == leaf.placements


def check_traffic_and_products(mesh):
    """No collective has more than the input's gradient, and the student takes three products."""
    x, weight, _ = make_layer((24,), 64, 1_200)
    target = torch.randint(1_200, (24,), generator=torch.Generator().manual_seed(0))
    layer = dict(input=x, linear_weight=weight)
    teacher = dict(teacher_input=x, teacher_weight=weight.flip(0), beta=0.5)
    for op, arguments, products in [
        ("linear_cross_entropy", layer | dict(target=target, label_smoothing=0.1), 3),
        ("linear_log_probs", layer | dict(target=target, entropy=True), 3),
        ("linear_distillation_loss", layer | teacher, 4),
    ]:
        given = distributed(op, arguments, mesh)
        with Watched() as watched:
            step(op, given)
        assert 0 < watched.largest <= x.numel()
        assert watched.multiply_adds == products * 24 * 64 * 1_200 // mesh.size()
        with FlopCounterMode(display=False):  # under which the op takes another route
            found = step(op, given)
        assert_all_close(whole(found), expected(op, arguments), 1e-5)


class Watched:
    """Counts through torch's profiler, which also sees what an op does inside."""

    def __enter__(self):
        self._profile = torch.profiler.profile(record_shapes=True).__enter__()
        return self

    def __exit__(self, *exception):
        self._profile.__exit__(*exception)
        events = self._profile.events()
        sent = [shape for e in events if e.name.startswith("gloo:") for shape in e.input_shapes]
        self.largest = max(map(math.prod, sent))
        products = [e for e in events if e.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
        operands = [e.input_shapes[e.name != "aten::mm" :][:2] for e in products]
        self.multiply_adds = sum(math.prod(left) * right[1] for left, right in operands)


def check_other_placements(mesh):
    x, weight, _ = make_layer((4, 6), WIDTH, CLASSES)
    arguments = dict(input=x, linear_weight=weight, target=torch.arange(24).view(4, 6))
    wanted = expected("linear_cross_entropy", arguments)

    def everywhere(tensor, placement):
        if placement.is_partial():
            return DTensor.from_local(tensor / mesh.size(), mesh, [placement] * mesh.ndim)
        return distribute_tensor(tensor, mesh, [placement] * mesh.ndim, src_data_rank=None)

    for of_input, of_weight in [
        (Shard(1), Shard(0)),  # as under sequence parallelism
        (Shard(1), Replicate()),
        (Shard(2), Shard(1)),
        (Partial(), Shard(0)),
    ]:
        given = dict(input=everywhere(x, of_input), linear_weight=everywhere(weight, of_weight))
        assert_all_close(whole(step("linear_cross_entropy", arguments | given)), wanted, 1e-5)


def check_checkpoints_compile_and_float16(mesh):
    x, weight, _ = make_layer(SHAPE, WIDTH, CLASSES)
    target, options = make_tokens(SHAPE, CLASSES, *OPTIONS)
    arguments = dict(input=x, linear_weight=weight, target=target) | options
    given = distributed("linear_cross_entropy", arguments, mesh)
    wanted = expected("linear_cross_entropy", arguments)
    for wrap in [
        lambda op: lambda **given: checkpoint(op, use_reentrant=False, **given),
        lambda op: torch.compile(lambda **given: op(**given), backend="aot_eager"),
    ]:
        assert_all_close(whole(step("linear_cross_entropy", given, wrap)), wanted, 1e-5)
    with torch.autocast("cpu", torch.float16):
        found = step("linear_cross_entropy", given)
    assert_all_close(whole(found), wanted, 5e-3)


def check_nan_on_one_rank(mesh):
    """All ranks must still compute the same rows."""
    x, weight, _ = make_layer((8,), WIDTH, CLASSES)
    weight[-1, 0] = torch.nan
    target = torch.tensor([-100, -100, -100, 1, 2, 3, 4, 5])
    given = distributed("linear_cross_entropy", dict(input=x, linear_weight=weight), mesh)
    loss, of_input, _ = whole(step("linear_cross_entropy", given | dict(target=target)))
    assert loss.isnan()
    assert not of_input[:3].any()


def check_errors(mesh):
    x, weight, _ = make_layer((6,), WIDTH, CLASSES)
    given = distributed("linear_cross_entropy", dict(input=x, linear_weight=weight), mesh)
    target = torch.arange(6)

    def refused(message, target=target, **changes):
        with pytest.raises((ValueError, TypeError), match=message):
            fastctc.linear_cross_entropy(target=target, **given | changes)

    refused("has classes 0 to 96", target=torch.full((6,), CLASSES))
    refused(r"target must have shape \(6,\)", target=target[:3])
    refused("if their input is one too", input=x)
    refused("pass target.detach", target=torch.rand(6, CLASSES, requires_grad=True))
    if "classes" in mesh.mesh_dim_names:
        one = distributed("linear_cross_entropy", dict(linear_weight=weight[:1]), mesh)
        refused("leave a rank without any", **one)


def main():
    names, sizes = zip(*(dim.split("=") for dim in os.environ["MESH"].split(",")), strict=True)
    mesh = init_device_mesh("cpu", tuple(map(int, sizes)), mesh_dim_names=names)
    if "tokens" not in names:
        check_traffic_and_products(mesh)
    # By their own widths, three ranks would plan chunks of 8, 8 and 16 rows.
    plan.CPU_ROWS, plan.CPU_BYTES = 4, 8 * 64 * 4
    check_results(mesh)
    check_other_placements(mesh)
    check_checkpoints_compile_and_float16(mesh)
    check_nan_on_one_rank(mesh)
    check_errors(mesh)


if __name__ == "__main__":
    ranks.join(main)
