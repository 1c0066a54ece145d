"""`torch.compile` on a GPU, with and without its CUDA graphs."""

import pytest
import torch

import fastctc
from ce_cases import assert_all_close, differentiate
from conv_cases import depthwise_case, gate_case
from ctc_cases import make_case
from gpu_cases import moved, on_both_backends
from head_cases import NAMES, Call, make_call

OPS = ["ctc_loss", "conv_gate", "depthwise_conv1d", "ce-mean", "linear-none", "ctc-mean"]
OPS += ["conditioned-mean"]
SMALL = ["input_lengths", "target_lengths", "lengths", "target", "weight", "mask", "token_weight"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def call_of(op):
    if op == "ctc_loss":
        x, *labels = make_case(2, 9, 6, 3, ragged=False)
        return Call(fastctc.ctc_loss, [x], dict(zip(NAMES, labels, strict=True), from_logits=True))
    if op in ("conv_gate", "depthwise_conv1d"):
        case = (gate_case if op == "conv_gate" else depthwise_case)(2, 9, 8, 3)
        return Call(getattr(fastctc, op), [*case.values()], dict(lengths=torch.tensor([9, 9])))
    return make_call(op)


def check(op, device, on_host=(), **settings):
    """With CUDA graphs the first call warms up, the second captures, and the others replay."""

    def model(*inputs, **options):
        return Call(call.op, inputs, options)(*(2 * x for x in inputs))

    call, compiled = call_of(op), torch.compile(model, fullgraph=True, **settings)
    for _ in range(4):
        for name in call.options.keys() & {"input_lengths", "lengths"}:
            call.options[name][1] = max(call.options[name][1] - 1, 3)
        if "mask" in call.options:
            call.options["mask"] = call.options["mask"].roll(1)
        call = call._replace(inputs=[0.9 * x for x in call.inputs])
        given = moved(call, device, on_host)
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
    check(op, gpu, SMALL, mode="reduce-overhead")
    assert {backend for backend, _ in calls} == {"triton"}


@pytest.mark.parametrize("op", OPS)
def test_dynamic_shapes(gpu, calls, op):
    check(op, gpu, dynamic=True)
    assert {backend for backend, _ in calls} == {"triton"}


@pytest.mark.parametrize("on_host", [False, True])
def test_only_a_call_that_reads_the_host_leaves_the_graph(gpu, on_host):
    def backend(module, _):
        targets = (node.target for part in module.modules() for node in part.graph.nodes)
        ours = (target for target in targets if getattr(target, "namespace", "") == "fastctc")
        unsafe.update(str(op) for op in ours if torch.Tag.cudagraph_unsafe in op.tags)
        return module

    unsafe, call = set(), moved(call_of("ctc_loss"), gpu, SMALL * on_host)
    torch.compile(lambda x: call(x), backend=backend, fullgraph=True)(*call.leaves())
    assert unsafe == ({"fastctc._ctc_forward.from_host"} if on_host else set())


def test_lengths_on_the_host_are_still_checked(gpu):
    x, targets, *_ = make_case(2, 9, 6, 3).to(gpu)
    compiled = torch.compile(fastctc.ctc_loss, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        compiled(x, targets, torch.tensor([9, 9]), torch.tensor([3, 3]))
    with pytest.raises(ValueError, match="input_lengths is 10 for sample 1"):
        compiled(x, targets, torch.tensor([9, 10]), torch.tensor([3, 3]))
