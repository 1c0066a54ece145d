"""What every op does on every backend."""

import torch

from devtools.cases.ctc import UNIT_ROUNDOFF, is_interpreted
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import assert_all_close, differentiate
from op_cases import assert_right, each_example, example

each_op = each_example(quick=AUTOGRAD_OPS)


def spread(x):
    """The same values, with the dimensions reversed in memory and NaN or junk between them."""
    order = list(reversed(range(x.dim())))
    junk = torch.full_like(x, torch.nan if x.is_floating_point() else 1)
    return (
        torch.stack([junk.permute(order), x.permute(order)], -1).contiguous()[..., 1].permute(order)
    )


def gradients(function, case, place=0):
    """One result and its gradients, which are zero for an input that it does not use."""
    leaves = case.leaves()
    result = function(*leaves)[place]
    return [
        result,
        *torch.autograd.grad(result, leaves, result.detach() + 1, materialize_grads=True),
    ]


@each_op
def test_nan_in_what_does_not_count_reaches_nothing(label, device):
    """An entry does not count for a result if its gradient in float64 is exactly zero."""
    case, poisoned = example(label), 0
    for place in range(AUTOGRAD_OPS[case.name].results):
        exact = case.with_inputs(x.double() for x in case.tensors)
        wanted = gradients(case.function("plain"), exact, place)
        unused = [grad == 0 for grad in wanted[1:]]
        poisoned += sum(int(mask.sum()) for mask in unused)
        pairs = zip(case.tensors, unused, strict=True)
        given = case.with_inputs(x.masked_fill(mask, torch.nan) for x, mask in pairs)
        given = given.mapped(lambda x: x.to(device))
        actual = gradients(given.function(), given, place)
        assert_right(actual, [x.detach() for x in wanted])
        assert not any(g.cpu()[mask].any() for g, mask in zip(actual[1:], unused, strict=True))
    assert poisoned or label.endswith("-bare"), "the op's example needs padding or masked tokens"


@each_op
def test_any_strides_of_arguments_saved_tensors_and_upstream_gradients(label, device):
    case = example(label)
    given = case.mapped(lambda x: spread(x.to(device)))
    leaves = [x.requires_grad_() for x in given.tensors]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: spread(x.detach()), lambda x: x):
        results = given.function()(*leaves)
    grads = torch.autograd.grad(results, leaves, [spread(x.detach() + 1) for x in results])
    exact = [x.double().requires_grad_() for x in case.tensors]
    wanted = case.function("plain")(*exact)
    wanted_grads = torch.autograd.grad(wanted, exact, [x.detach() + 1 for x in wanted])
    assert_right([*results, *grads], [x.detach() for x in (*wanted, *wanted_grads)])
    assert all(torch.equal(x.cpu(), y) for x, y in zip(leaves, case.tensors, strict=True))


@each_op
def test_autocast_gives_each_gradient_in_its_inputs_dtype(label, device):
    """The first input is in half precision, as from a layer, and the parameters are not."""
    case = example(label, dtype=torch.float16)
    inputs = [case.tensors[0], *(x.float() for x in case.tensors[1:])]
    function = case.mapped(lambda x: x.to(device)).function()
    with torch.autocast(device.type, torch.float16):
        actual = differentiate(function, inputs, device)
    wanted = differentiate(case.function("plain"), [x.double() for x in inputs])
    assert [grad.dtype for grad in actual[-len(inputs) :]] == [x.dtype for x in inputs]
    assert all(x.dtype == torch.float32 for x in actual if x.dim() == 0)
    assert_all_close(actual, wanted, 3 * UNIT_ROUNDOFF[torch.float16])


@each_op
def test_a_second_run_gives_the_same_bits(label, device):
    case = example(label, scale=1 if is_interpreted() else 3)
    loss = case.mapped(lambda x: x.to(device)).loss()
    first, second = (differentiate(loss, case.tensors, device) for _ in range(2))
    case.check(*first)
    assert all(map(torch.equal, first, second))


@each_op
def test_each_input_trains_while_the_others_are_frozen(label, device):
    case = example(label)
    given, (value, *wanted) = case.mapped(lambda x: x.to(device)), case.exact()
    for i, grad in enumerate(wanted):
        inputs = [x.detach().requires_grad_(j == i) for j, x in enumerate(given.tensors)]
        loss = given.loss()(*inputs)
        assert_right([loss, *torch.autograd.grad(loss, inputs[i])], [value, grad])
    frozen = given.loss()(*given.tensors)
    assert not frozen.requires_grad
    assert_right([frozen], [value])
