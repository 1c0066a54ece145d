"""`FlopCounterMode` sees the products and convolutions of every op."""

import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from devtools.cases.tokens import differentiate
from op_cases import each_example, example


def flops(function, *inputs):
    """Of the forward pass without gradients, and of a training step."""
    with FlopCounterMode(display=False) as forward, torch.no_grad():
        function(*inputs)
    with FlopCounterMode(display=False) as step:
        leaves = [x.detach().requires_grad_() for x in inputs]
        torch.autograd.grad(function(*leaves), leaves)
    return forward.get_total_flops(), step.get_total_flops()


@each_example()
def test_the_count_is_near_that_of_plain_pytorch(label):
    """Padding costs us less. Label columns, and computing again in backward, cost more."""
    case = example(label)
    plain, plain_step = flops(case.loss("plain"), *case.tensors)
    forward, step = flops(case.loss(), *case.tensors)
    assert 0.6 * plain <= forward <= 1.2 * plain
    least = min(3 * plain, plain_step)  # a teacher's product has no backward pass
    assert 0.6 * least <= step <= 4.2 * plain
    with FlopCounterMode(display=False):
        case.check(*differentiate(case.loss(), case.tensors))


@each_example()
def test_without_values_every_row_counts(label):
    case = example(label)
    meta, real = case.mapped(lambda x: x.to("meta")), flops(case.loss(), *case.tensors)
    counts = flops(meta.loss(), *meta.tensors)
    assert all(count <= bound <= 1.7 * count for count, bound in zip(real, counts, strict=True))
    with FakeTensorMode() as mode:
        fake = case.mapped(mode.from_tensor)
        assert flops(fake.loss(), *fake.tensors) == counts
