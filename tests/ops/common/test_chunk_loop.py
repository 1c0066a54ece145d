"""The heads' chunk loop serves losses that no op has yet. Each is compared with float64."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import schema
from fastctc._linear.arguments import NO_GRADIENTS, Layer, LayerNames, check_layer
from fastctc._linear.layer import OutputLayer, output_layer
from fastctc._linear.loss_head import LossAndGradients, LossHead
from fastctc._linear.plan import logits_bytes, plan_chunks
from fastctc._linear.products import Products
from fastctc._linear.selection import ALL_ROWS, select_rows
from fastctc.backends.reference import backend

FLOAT = torch.float32
TRAINED = (FLOAT, FLOAT, None)
PRODUCTS = Products(backend, torch.device("cpu"), FLOAT)


@pytest.fixture(autouse=True, params=[1000, 7], ids=["one chunk", "several"])
def rows_per_chunk(request, chunk_rows):
    torch.manual_seed(0)
    chunk_rows(request.param)
    return request.param


def assert_matches_float64(loss, gradients, plain, tensors):
    leaves = [tensor.double().requires_grad_() for tensor in tensors]
    exact = plain(*leaves)
    for found, expected in zip(
        (loss, *gradients), (exact, *torch.autograd.grad(exact, leaves)), strict=True
    ):
        assert (found - expected).norm() < 1e-5 * expected.norm()


def test_two_layers_go_through_their_rows_in_step(rows_per_chunk):
    input, weight = torch.randn(3, 10, 4), torch.randn(50, 4)
    teacher_input, teacher_weight = torch.randn(3, 10, 6), torch.randn(50, 6)
    mask = torch.rand(3, 10) < 0.8
    selection = select_rows(mask, worth_a_wait=True)
    plan = plan_chunks(len(selection.picked), 2 * logits_bytes(PRODUCTS, 50), on_cpu=True)
    student = output_layer(PRODUCTS, Layer(input, weight, None), TRAINED, selection, plan)
    frozen = Layer(teacher_input, teacher_weight, None)
    teacher = output_layer(PRODUCTS, frozen, NO_GRADIENTS, selection, plan)
    assert (plan.chunks > 1) == (rows_per_chunk == 7)

    loss = 0
    for chunk, taught in zip(student.chunks(), teacher.chunks(), strict=True):
        target = taught.logits.softmax(1)
        loss += F.cross_entropy(chunk.logits, target, reduction="sum")
        chunk.logits.copy_(chunk.logits.softmax(1) - target)
        student.backpropagate(chunk)

    def plain(input, weight):
        target = F.linear(teacher_input[mask].double(), teacher_weight.double()).softmax(1)
        return F.cross_entropy(F.linear(input[mask], weight), target, reduction="sum")

    assert_matches_float64(loss, student.gradients()[:2], plain, (input, weight))


def test_a_second_layer_has_names_of_its_own():
    class Inputs(NamedTuple):
        student: Layer
        teacher: Layer

    with pytest.raises(TypeError, match=r"'linear_weight'.* would come twice"):
        schema.signature(schema.fields(Inputs), 1)
    names = LayerNames("teacher_input", "teacher_weight", "teacher_bias")
    with pytest.raises(ValueError, match=r"teacher_weight must have shape .* for teacher_input"):
        check_layer(Layer(torch.ones(2, 3), torch.ones(5, 4), None), names)


def test_a_step_can_come_between_the_statistics_and_the_gradient():
    """Two shards of a vocabulary exchange their log-sum-exps."""
    input, weight = torch.randn(30, 4), torch.randn(50, 4)
    plan = plan_chunks(30, logits_bytes(PRODUCTS, 50), on_cpu=True)
    shards = [
        output_layer(PRODUCTS, Layer(input, shard, None), TRAINED, ALL_ROWS, plan)
        for shard in weight.split([31, 19])
    ]

    loss = 0
    for chunks in zip(*(shard.chunks() for shard in shards), strict=True):
        whole = torch.logaddexp(*(chunk.logits.logsumexp(1) for chunk in chunks))
        loss += whole.sum()
        for shard, chunk in zip(shards, chunks, strict=True):
            chunk.logits.sub_(whole[:, None]).exp_()
            shard.backpropagate(chunk)

    of_inputs, of_weights, _ = zip(*(shard.gradients() for shard in shards), strict=True)
    gradients = (sum(of_inputs), torch.cat(of_weights))
    assert_matches_float64(
        loss, gradients, lambda *layer: F.linear(*layer).logsumexp(1).sum(), (input, weight)
    )


class JoinedRows:
    """`relu(frames[t] + labels[u])` for every pair, as in a transducer's joiner."""

    needs_gradient = True

    def __init__(self, frames, labels):
        self.tensors = frames, labels
        self.pairs = torch.cartesian_prod(torch.arange(len(frames)), torch.arange(len(labels)))
        self.count = len(self.pairs)
        self.sums = torch.zeros_like(frames), torch.zeros_like(labels)

    def produce(self, span):
        frames, labels = self.tensors
        t, u = self.pairs[span].unbind(1)
        return (frames[t] + labels[u]).relu()

    def room_for_gradient(self, span):
        return None

    def take_gradient(self, span, gradient):
        gradient = gradient * (self.produce(span) > 0)
        for total, index in zip(self.sums, self.pairs[span].unbind(1), strict=True):
            total.index_add_(0, index, gradient)

    def gradients(self):
        return self.sums


class JoinerSaved(NamedTuple):
    frames: Tensor
    labels: Tensor
    linear_weight: Tensor
    linear_bias: Tensor
    gradient_scale: Tensor | None


class Joiner(LossHead):
    differentiable = JoinerSaved._fields[:4]
    saved_type = JoinerSaved

    def operand_dtype(self, options):
        return FLOAT

    def argument_dtypes(self, options):
        return [FLOAT] * 4

    def compute_loss_and_gradients(self, products, inputs, options, dtypes):
        frames, labels, weight, bias = inputs
        rows = JoinedRows(frames, labels)
        layer = OutputLayer(products, rows, weight, bias, weight_dtype=FLOAT, bias_dtype=FLOAT)
        loss = 0
        for chunk in layer.chunks():
            loss += chunk.logits.logsumexp(1).sum()
            chunk.logits.copy_(chunk.logits.softmax(1))
            layer.backpropagate(chunk)
        return LossAndGradients((loss,), layer.gradients(), None)


def test_a_head_can_make_its_rows_on_demand_and_have_four_gradients():
    def plain(frames, labels, weight, bias):
        return 3 * F.linear((frames[:, None] + labels).relu(), weight, bias).logsumexp(-1).sum()

    inputs = (torch.randn(6, 4), torch.randn(5, 4), torch.randn(50, 4), torch.randn(50))
    op, needs = Joiner(plain), [True] * 4
    (loss,), saved = op.forward(backend, inputs, (), needs)
    gradients = op.backward(backend, saved, (), needs, [torch.tensor(3.0)], may_overwrite=True)
    assert_matches_float64(3 * loss, gradients, plain, inputs)
