"""Every op under torch.func, eager and compiled."""

from contextlib import nullcontext

import pytest
import torch
from torch import func
from torch._dynamo.exc import UserError

from devtools.cases.ops import AUTOGRAD_OPS
from op_cases import assert_right, each_example, each_way, example


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def all_of(inputs):
    return tuple(range(len(inputs)))


def stacked(inputs):
    """Two samples."""
    return [torch.stack([x, 0.5 * x]) for x in inputs]


def grad(loss, results, inputs, constants):
    grads, value = func.grad_and_value(loss, all_of(inputs))(*inputs)
    return [value, *grads]


def grad_of_the_last(loss, results, inputs, constants):
    return [func.grad(loss, len(inputs) - 1)(*inputs)]


def vjp(loss, results, inputs, constants):
    values, pull = func.vjp(results, *inputs)
    return [*values, *pull(tuple(x + 1 for x in values)), *pull(tuple(x * 2 for x in values))]


def jacrev(loss, results, inputs, constants):
    return [block for row in func.jacrev(results, all_of(inputs))(*inputs) for block in row]


def vmap(loss, results, inputs, constants):
    return list(func.vmap(results)(*stacked(inputs)))


def vmap_of_grad(loss, results, inputs, constants):
    """Per-sample gradients: the first input and the labels vary, and the parameters do not."""

    def one(x, constants):
        return func.grad(loss, all_of(inputs))(x, *inputs[1:], **constants)

    varied = {k: torch.stack([v, v.flip(0)]) for k, v in constants.items()}
    return list(func.vmap(one)(stacked(inputs)[0], varied))


def grad_of_vmap(loss, results, inputs, constants):
    def total(*inputs):
        return func.vmap(lambda x: loss(x, *inputs[1:]))(stacked(inputs)[0]).sum()

    return list(func.grad(total, all_of(inputs))(*inputs))


def nested_vmap(loss, results, inputs, constants):
    last = [x.movedim(0, -1) for x in stacked(stacked(inputs))]
    return [func.vmap(func.vmap(loss), -1)(*last)]


TRANSFORMS = {
    f.__name__: f
    for f in (grad, grad_of_the_last, vjp, jacrev, vmap, vmap_of_grad, grad_of_vmap, nested_vmap)
}


def looped(function, dims=0):
    """For torch's CTC, which has no batching rule."""

    def mapped(*arguments):
        samples = [
            function(*torch.utils._pytree.tree_map(lambda x, i=i: x.select(dims, i), arguments))
            for i in range(2)
        ]
        return torch.utils._pytree.tree_map(lambda *parts: torch.stack(parts), *samples)

    return mapped


def looped_jacobian(function, _):
    return lambda *inputs: torch.autograd.functional.jacobian(function, inputs)


def check(case, transform, wrap=lambda function: function, way="function"):
    loss, results, constants = case.loss(way), case.function(way), case.constants
    actual = wrap(lambda *inputs: transform(loss, results, inputs, constants))(*case.tensors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(func, "vmap", looped)
        patch.setattr(func, "jacrev", looped_jacobian)
        exact = tuple(x.double() for x in case.tensors)
        wanted = transform(case.loss("plain"), case.function("plain"), exact, constants)
    assert_right(actual, wanted)


def compiler(backend):
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


@each_example(quick=AUTOGRAD_OPS)
@pytest.mark.parametrize("way", TRANSFORMS)
def test_eager(label, way):
    check(example(label), TRANSFORMS[way])


@each_way(TRANSFORMS, quick=["grad", "vjp", "vmap", "vmap_of_grad"], varied=["vmap_of_grad"])
def test_compiled(label, way):
    # torch 2.11 cannot compile jacrev of any function with two results.
    case = example(label)
    old = way == "jacrev" and torch.__version__ < "2.12"
    refused = old and len(case.function("plain")(*case.tensors)) > 1
    with pytest.raises(UserError, match="data-dependent") if refused else nullcontext():
        check(case, TRANSFORMS[way], compiler("aot_eager"))


@each_way(["vmap_of_grad"], quick=[])
def test_inductor(label, way):
    check(example(label), TRANSFORMS[way], compiler("inductor"))


@each_example(quick=["cross_entropy"], labels=AUTOGRAD_OPS)
@pytest.mark.parametrize("way", ["grad", "vmap_of_grad"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_autograd_function(label, way, compiled):
    wrap = compiler("aot_eager") if compiled else lambda function: function
    check(example(label), TRANSFORMS[way], wrap, "apply")


@each_way(["eager", "compiled"], quick=["eager"] * len(AUTOGRAD_OPS), varied=["eager"])
def test_backward_after_vmap(label, way):
    case = example(label)
    loss, leaves = case.loss(), case.leaves()

    def mapped(*inputs):
        return func.vmap(loss)(*(x.expand(2, *x.shape) for x in inputs)).mean()

    value = (compiler("aot_eager")(mapped) if way == "compiled" else mapped)(*leaves)
    case.check(value, *torch.autograd.grad(value, leaves))


@each_way(["eager", "compiled"], quick=["eager"] * len(AUTOGRAD_OPS))
def test_the_value_from_grad_can_be_trained_but_its_gradient_cannot(label, way):
    case = example(label)
    step, leaves = func.grad_and_value(case.loss()), case.leaves()
    if way == "eager":
        value = step(*leaves)[1]
        case.check(value, *torch.autograd.grad(value, leaves))
    gradient, _ = (compiler("aot_eager")(step) if way == "compiled" else step)(*leaves)
    assert_right([gradient], case.exact()[1:2])
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


def second(loss, x):
    return func.grad(lambda x: func.grad(loss)(x).square().sum())(x)


def forward(loss, x):
    return func.jvp(loss, (x,), (torch.ones_like(x),))[1]


def forward_over_reverse(loss, x):
    return forward(func.grad(loss), x)


def forward_through_vjp(loss, x):
    value, pull = func.vjp(loss, x)
    return forward(pull, value)


REFUSED = {f.__name__: f for f in (second, forward, forward_over_reverse, forward_through_vjp)}


@each_way(REFUSED, quick=REFUSED)
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.release)])
@pytest.mark.parametrize("entry", ["function", "apply"])
def test_forward_mode_and_second_derivatives_are_refused(label, way, backend, entry):
    case = example(label)
    loss, (first, *rest), transform = case.loss(entry), case.tensors, REFUSED[way]

    def run(x):
        return transform(lambda x: loss(x, *rest), x)

    # With fullgraph, Dynamo would put its own words in place of a NotImplementedError's.
    message = r"no (second|forward-mode) derivative"
    if backend and way == "forward_through_vjp":  # torch cannot resume with a vjp's closure
        message += "|Cannot access storage of TensorWrapper"
    with pytest.raises(RuntimeError, match=message):
        (torch.compile(run, backend=backend) if backend else run)(first)


@each_example(labels=[f"{name}-options" for name in AUTOGRAD_OPS])
def test_a_gradient_by_a_weight_that_gets_none_is_refused(label):
    case = example(label)
    for name, weight in case.constants.items():
        if weight.is_floating_point() and "teacher" not in name:  # which is detached
            with pytest.raises(ValueError, match=f"{name} requires grad"):
                func.grad(lambda w, name=name: case.loss()(*case.tensors, **{name: w}))(weight)


@each_example(labels=AUTOGRAD_OPS)
def test_functionalize_raises(label):
    """torch has no rule for an autograd Function under this transform."""
    case = example(label)
    with pytest.raises(RuntimeError, match="NYI: Functionalize rule for custom_function_call"):
        func.functionalize(case.loss())(*case.tensors)


@each_example(quick=AUTOGRAD_OPS)
def test_each_result_alone(label):
    case = example(label)
    ours, plain = case.function(), case.function("plain")
    for i in range(AUTOGRAD_OPS[case.name].results):
        actual, wanted = (
            func.grad(lambda *x, f=f, i=i: f(*x)[i].square().sum(), all_of(inputs))(*inputs)
            for f, inputs in ((ours, case.tensors), (plain, [x.double() for x in case.tensors]))
        )
        assert_right(actual, wanted)
