"""Every op under autograd, and with unusual tensors: the right gradient, or an error."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.tokens import differentiate
from op_cases import assert_right, each_example, example

# A dispatch mode sends a call through the registered ops, which an eager call goes round.
both_paths = pytest.mark.parametrize(
    "path", [nullcontext, lambda: FlopCounterMode(display=False)], ids=["eager", "registered"]
)
pytestmark = each_example()


@pytest.mark.parametrize("way", ["function", "apply"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients(label, way, dtype):
    case = example(label, dtype=dtype)
    actual = differentiate(case.loss(way), case.tensors)
    case.check(*actual)
    if dtype == torch.float64:
        torch.testing.assert_close(actual, case.exact(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@both_paths
def test_without_gradients(label, mode, path):
    case = example(label)
    leaves = case.leaves()
    with mode(), path():
        results = case.function()(*leaves)
    assert not any(result.requires_grad for result in results)
    assert_right(results, case.function("plain")(*(x.double() for x in case.tensors)))


@both_paths
def test_backward_twice(label, path):
    case = example(label)
    leaves = case.leaves()
    with path():
        loss = case.loss()(*leaves)
        (0.25 * loss).backward(retain_graph=True)
        (0.75 * loss).backward()
    case.check(loss, *(x.grad for x in leaves))


@both_paths
def test_results_may_be_changed_in_place_and_arguments_are_not(label, path):
    case, before = example(label), example(label)
    leaves = case.leaves()
    with path():
        results = [result.mul_(0.5) for result in case.function()(*leaves)]
        grads = torch.autograd.grad(sum(2 * result.sum() for result in results), leaves)
    wanted = differentiate(case.function("plain"), [x.double() for x in case.tensors])
    assert_right([*(2 * result for result in results), *grads], wanted)
    assert all(map(torch.equal, leaves, before.tensors))
    assert all(map(torch.equal, case.constants.values(), before.constants.values()))


@both_paths
def test_an_argument_that_changes_before_backward_is_noticed_or_does_no_harm(label, path):
    for name in [*example(label).inputs, *example(label).constants]:
        case = example(label)
        leaves = case.leaves()
        inputs = dict(zip(case.inputs, [1 * x for x in leaves], strict=True))
        with path():
            loss = case.loss()(*inputs.values())
        (inputs | case.constants)[name].detach().fill_(1)
        try:
            grads = torch.autograd.grad(loss, leaves)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
        else:
            example(label).check(loss, *grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_may_compute_again_on_another_backend(label, reentrant, calls):
    case = example(label)
    leaves = case.leaves()
    with fastctc.use_backend("reference"):
        loss = checkpoint(case.loss(), *leaves, use_reentrant=reentrant)
    loss.backward()
    assert {backend for backend, _ in calls} == {"reference", "cpu"}
    case.check(loss, *(x.grad for x in leaves))


@both_paths
def test_a_vectorised_jacobian(label, path):
    case = example(label)
    with path():
        actual = functional.jacobian(case.function(), case.tensors, vectorize=True)
    wanted = functional.jacobian(case.function("plain"), tuple(x.double() for x in case.tensors))
    assert_right(sum(actual, ()), sum(wanted, ()))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_the_backward_pass_of_an_eager_call(label):
    case, factors = example(label), torch.tensor([0.5, -2.0])
    leaves = case.leaves()
    loss = case.loss()(*leaves)
    grads = torch.vmap(lambda factor: torch.autograd.grad(loss, leaves, factor))(factors)
    for i, factor in enumerate(factors):
        case.check(loss, *(grad[i] / factor for grad in grads))


def negated(x):
    """The same values, in memory that holds their negatives."""
    return torch._neg_view(-x) if x.dtype != torch.bool else x


def test_lazily_negated_tensors(label):
    case = example(label)
    given = case.mapped(negated)
    case.check(*differentiate(given.loss(), given.tensors))

    leaves = case.leaves()
    results = case.function()(*leaves)
    grads = torch.autograd.grad(results, leaves, [negated(torch.ones_like(x)) for x in results])
    wanted = differentiate(case.function("plain"), [x.double() for x in case.tensors])
    assert_right([*results, *grads], wanted)


def test_zero_tensors_that_have_no_memory(label):
    case = example(label)
    for i, x in enumerate(case.tensors):
        zero = torch._efficientzerotensor(x.shape)
        given = case.with_inputs(zero if j == i else y for j, y in enumerate(case.tensors))
        wanted = given.with_inputs(y.clone() + torch.zeros(y.shape) for y in given.tensors)
        wanted.check(*differentiate(case.loss(), given.tensors))

    leaves = case.leaves()
    results = case.function()(*leaves)
    upstream = [torch._efficientzerotensor(result.shape) for result in results]
    assert not any(grad.any() for grad in torch.autograd.grad(results, leaves, upstream))


def test_a_subclass_of_tensor(label):
    class Tagged(torch.Tensor):
        pass

    case = example(label)
    leaves = case.leaves()
    loss = case.mapped(lambda x: x.as_subclass(Tagged)).loss()(
        *(x.as_subclass(Tagged) for x in leaves)
    )
    case.check(loss, *torch.autograd.grad(loss, leaves))


def test_the_meta_device(label):
    case = example(label)
    given = case.mapped(lambda x: x.to("meta"))
    leaves = given.leaves()
    results = given.function()(*leaves)
    found = [*results, *torch.autograd.grad(sum(x.sum() for x in results), leaves)]
    wanted = differentiate(case.function(), case.tensors)
    assert [(x.shape, x.dtype, x.is_meta) for x in found] == [
        (x.shape, x.dtype, True) for x in wanted
    ]


def test_one_meta_tensor_among_real_ones_is_refused(label):
    case = example(label)
    for name, x in [*case.inputs.items(), *case.constants.items()][1:]:
        with pytest.raises(ValueError, match="meta"):
            getattr(fastctc, case.name)(**case.others | case.inputs | {name: x.to("meta")})


@both_paths
def test_a_second_derivative_is_refused(label, path):
    case = example(label)
    leaves = case.leaves()
    with path(), pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(case.loss()(*leaves), leaves, create_graph=True)


@pytest.mark.parametrize("way", ["function", "apply"])
def test_forward_mode_is_refused(label, way):
    case = example(label)
    for i, x in enumerate(case.tensors):
        with forward_ad.dual_level():
            inputs = list(case.tensors)
            inputs[i] = forward_ad.make_dual(x, torch.ones_like(x))
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                case.loss(way)(*inputs)


@both_paths
def test_forward_mode_through_the_backward_pass_is_refused(label, path):
    case = example(label)
    leaves = case.leaves()
    with forward_ad.dual_level(), path():
        loss = case.loss()(*leaves)
        case.check(loss, *torch.autograd.grad(loss, leaves, retain_graph=True))  # no tangent yet
        upstream = forward_ad.make_dual(torch.ones(()), torch.ones(()))
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.autograd.grad(loss, leaves, upstream)
