"""`torch.compile` on a GPU, with and without its CUDA graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastctc
from devtools.cases.ctc import make_case
from devtools.cases.heads import Call, make_call
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import assert_all_close, differentiate
from gpu_cases import example, for_every_op, moved, on_both_backends, small_tensors, step_of

OPS = [*AUTOGRAD_OPS, "ce-mean", "linear-none"]  # those two have masks and weights


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def check(op, device, on_host=False, **settings):
    """With CUDA graphs the first call warms up, the second captures, and the others replay."""

    def model(*inputs, **options):
        return Call(call.op, inputs, options)(*(2 * x for x in inputs))

    call = example(op) if op in AUTOGRAD_OPS else make_call(op)
    compiled = torch.compile(model, fullgraph=True, **settings)
    for _ in range(4):
        call.options.update({name: value.roll(1, 0) for name, value in small_tensors(call).items()})
        call = call._replace(inputs=[0.9 * x for x in call.inputs])
        given = moved(call, device, small_tensors(call) if on_host else ())
        torch.compiler.cudagraph_mark_step_begin()
        actual, wanted = (
            differentiate(lambda *x, f=f, g=given: f(*x, **g.options), given.inputs, device)
            for f in (compiled, model)
        )
        assert_all_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("op", OPS)
@on_both_backends
def test_cuda_graphs(device, op):
    check(op, device, mode="reduce-overhead")


@pytest.mark.parametrize("op", OPS)
def test_cuda_graphs_with_lengths_and_labels_on_the_host(gpu, calls, op):
    check(op, gpu, on_host=True, mode="reduce-overhead")
    assert {backend for backend, _ in calls} == {"triton"}


@pytest.mark.parametrize("op", OPS)
def test_dynamic_shapes(gpu, calls, op):
    check(op, gpu, dynamic=True)
    assert {backend for backend, _ in calls} == {"triton"}


class InnerOps(TorchDispatchMode):
    """Notes whether each of fastctc's may be in a CUDA graph."""

    def __init__(self):
        super().__init__()
        self.safe = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastctc":
            self.safe[op.overloadpacket.__name__] = torch.Tag.cudagraph_unsafe not in op.tags
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("on_host", [False, True])
@for_every_op
def test_only_a_call_that_reads_the_host_leaves_the_graph(gpu, op, on_host):
    call = example(op)
    hosted = small_tensors(call) if on_host else {}
    with InnerOps() as seen:
        step_of(moved(call, gpu, hosted))()
    again = hosted and op == "linear_log_probs"  # its backward pass reads the labels too
    assert seen.safe == {f"_{op}_forward": not hosted, f"_{op}_backward": not again}


def test_lengths_on_the_host_are_still_checked(gpu):
    x, targets, *_ = make_case(2, 9, 6, 3).to(gpu)
    compiled = torch.compile(fastctc.ctc_loss, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        compiled(x, targets, torch.tensor([9, 9]), torch.tensor([3, 3]))
    with pytest.raises(ValueError, match="input_lengths is 10 for sample 1"):
        compiled(x, targets, torch.tensor([9, 10]), torch.tensor([3, 3]))
