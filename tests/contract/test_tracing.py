"""Every op compiled, exported or traced, and then trained."""

import io
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import assert_all_close, differentiate
from op_cases import assert_right, each_example, each_way, example
from torch_features import needs_jit_trace


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@each_example(quick=AUTOGRAD_OPS)
def test_compiled(label):
    case = example(label)
    compiled = torch.compile(case.loss(), fullgraph=True, backend="aot_eager")
    case.check(*differentiate(compiled, case.tensors))


@each_way(["function", "apply"], quick=["apply", "function"], varied=["function"])
def test_compiled_with_frozen_inputs_and_without_gradients(label, way):
    case = example(label)
    compiled = torch.compile(case.loss(way), fullgraph=True, backend="aot_eager")
    value, *_, last = case.exact()
    with torch.no_grad():
        assert_right([compiled(*case.leaves())], [value])
    leaf = case.leaves()[-1]
    loss = compiled(*case.tensors[:-1], leaf)
    assert_right([loss, *torch.autograd.grad(loss, leaf)], [value, last])


@each_way(
    ["autocast", "checkpoint"], quick=["checkpoint", "autocast", "autocast"], varied=["autocast"]
)
def test_compiled_inside(label, way):
    case = example(label)
    loss = case.loss()

    def checkpointed(*inputs):
        return checkpoint(loss, *inputs, use_reentrant=False)

    step = checkpointed if way == "checkpoint" else loss
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
        assert_all_close(differentiate(compiled, case.tensors), differentiate(loss, case.tensors))


@each_way(["function", "apply"], quick=["apply"])
def test_a_second_derivative_is_refused_under_dynamo_alone(label, way):
    """AOTAutograd, which the other backends use, refuses every second derivative itself."""
    case = example(label)
    leaves = case.leaves()
    loss = torch.compile(case.loss(way), fullgraph=True, backend="eager")(*leaves)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, leaves, create_graph=True)


@each_way(["aot_eager", "inductor"], quick=["aot_eager"], varied=["aot_eager"])
def test_one_compiled_graph_serves_all_shapes(label, way):
    """Inductor may compile again for the sums around the op, whose code depends on their size."""
    compiled = torch.compile(example(label).loss(), fullgraph=True, dynamic=True, backend=way)
    for turn, scale in enumerate([2, 3]):
        case = example(label, scale, seed=turn)
        with torch._dynamo.config.patch(error_on_recompile=turn > 0 and way != "inductor"):
            case.check(*differentiate(compiled, case.tensors, **case.constants))


class Model(nn.Module):
    """It takes the op's first input and its labels. The other inputs are its parameters."""

    def __init__(self, case, way="function"):
        super().__init__()
        self.loss, self.names = case.loss(way), list(case.constants)
        self.weights = nn.ParameterList(x.clone() for x in case.tensors[1:])

    def forward(self, x, *constants):
        weights = [self.weights[i] for i in range(len(self.weights))]  # torch 2.11 cannot unpack it
        return self.loss(x, *weights, **{k: constants[i] for i, k in enumerate(self.names)})


def decoys(case):
    """Arguments for tracing, with other values: those of the lengths must not be kept."""
    x, constants = case.tensors[0], case.constants.values()
    return (x.flip(0), *(torch.ones_like(constant) for constant in constants))


def train(module, case):
    leaves = [case.leaves()[0], *module.requires_grad_().parameters()]
    loss = module(leaves[0], *case.constants.values())
    case.check(loss, *torch.autograd.grad(loss, leaves))


def exported(case, way):
    model = Model(case, "apply" if "apply" in way else "function")
    model.requires_grad_("frozen" not in way)
    with torch.no_grad() if "no_grad" in way else nullcontext():
        program = torch.export.export(model, decoys(case), strict="strict" in way)
    if "decomposed" in way:
        program = program.run_decompositions()
    if "saved" in way:
        torch.export.save(program, file := io.BytesIO())
        file.seek(0)
        program = torch.export.load(file)
    assert "torch.ops.fastctc" in program.graph_module.print_readable(print_output=False)
    return program.module()


EXPORTS = [
    "strict-apply",  # first, so that its quick op has parameters
    "default",
    "strict",
    "no_grad",
    "strict-frozen",
    "decomposed",
    "saved",
    "frozen-decomposed-saved",
    "strict-no_grad-decomposed",
    "apply",
    "strict-frozen-apply",
]


@each_way(EXPORTS, quick=EXPORTS, varied=["strict", "frozen-decomposed-saved"])
def test_exported_and_then_trained(label, way):
    case = example(label)
    train(exported(case, way), case)


@each_way(["default", "frozen-decomposed"], quick=[])
def test_exported_and_then_compiled(label, way):
    case = example(label)
    train(torch.compile(exported(case, way), fullgraph=True, backend="aot_eager"), case)


class Stateless(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.loss, self.names = case.loss(), list(case.constants)

    def forward(self, inputs, constants):
        return self.loss(*inputs, **{k: constants[i] for i, k in enumerate(self.names)})


@each_way(["default", "strict"], quick=[])
def test_exported_with_dynamic_shapes(label, way):
    case = example(label, 2)
    arguments = (list(case.tensors), list(case.constants.values()))
    shapes = [[[torch.export.Dim.AUTO] * x.dim() for x in group] for group in arguments]
    program = torch.export.export(
        Stateless(case), arguments, dynamic_shapes=shapes, strict=way == "strict"
    )
    case = example(label, 3)
    leaves = case.leaves()
    value = program.module()(leaves, list(case.constants.values()))
    case.check(value, *torch.autograd.grad(value, leaves))


@each_example(quick=["depthwise_conv1d"], labels=AUTOGRAD_OPS)
def test_exported_and_then_given_an_input_of_another_dtype(device, label):
    """A program checks only shapes, so the op gets mixtures that its function would refuse."""
    case = example(label)
    case = case.with_inputs([x.bfloat16().float() for x in case.tensors])
    exact, case = case.exact(), case.mapped(lambda x: x.to(device))
    constants = list(case.constants.values())
    module = torch.export.export(Stateless(case), (list(case.tensors), constants)).module()
    for odd in range(len(case.tensors)):
        leaves = case.leaves()
        leaves[odd] = case.tensors[odd].bfloat16().requires_grad_()
        value = module(leaves, constants)
        found = [x.detach().cpu() for x in (value, *torch.autograd.grad(value, leaves))]
        assert_all_close(found, exact, 3e-2)


@each_way(["default", "decomposed"], quick=["decomposed"])
def test_exported_and_then_transformed(label, way):
    case = example(label)
    module, x, (value, grad, *_) = exported(case, way), case.tensors[0], case.exact()

    def loss(x):
        return module(x, *case.constants.values())

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(loss, (x,), (x,))
    module.requires_grad_(False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        loss(forward_ad.make_dual(x, x))
    leaf = case.leaves()[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(leaf), leaf, create_graph=True)
    assert_right([torch.func.grad(loss)(x)], [grad])
    mapped = torch.vmap(loss)(leaf.expand(2, *x.shape)).mean()
    assert_right([mapped, *torch.autograd.grad(mapped, leaf)], [value, grad])


@each_way(["default", "decomposed"], quick=[], labels=[f"{name}-options" for name in AUTOGRAD_OPS])
def test_an_exported_program_refuses_to_train_a_weight_that_gets_no_gradient(label, way):
    case = example(label)
    module = exported(case, way).requires_grad_(False)
    for name, weight in case.constants.items():
        if weight.is_floating_point() and "teacher" not in name:  # which is detached
            constants = case.constants | {name: weight.clone().requires_grad_()}
            with pytest.raises(ValueError, match=f"{name} requires grad"):
                module(case.tensors[0], *constants.values())


@needs_jit_trace
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@each_example()
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_traced_by_jit_and_then_trained(label, mode):
    case = example(label)
    with mode():
        traced = torch.jit.trace(Model(case), decoys(case), check_trace=False)
    for _ in range(3):  # the executor optimises a graph after it has profiled it
        train(traced, case)


@needs_jit_trace
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_calls_the_public_function_again():
    """So it forms no gradients under `no_grad`, and torch.func can transform it."""
    case = example("linear_cross_entropy")
    leaves = case.leaves()
    traced = torch.jit.trace(case.loss(), tuple(leaves), check_trace=False)

    def products(function):
        with torch.no_grad(), torch.profiler.profile() as profile:
            function(*leaves)
        return sum(event.name.endswith("mm") for event in profile.events())

    assert products(traced) == products(case.loss()) == 1
    gradients, loss = torch.func.grad_and_value(traced, (0, 1, 2))(*case.tensors)
    case.check(loss, *gradients)


@each_way(["real", "symbolic", "pre_dispatch"], quick=["real"] * len(AUTOGRAD_OPS), varied=["real"])
def test_traced_by_fx_and_then_trained(label, way):
    case = example(label)
    loss, names = case.loss(), list(case.constants)

    def step(inputs, constants):
        return loss(*inputs, **dict(zip(names, constants, strict=True)))

    options = dict(pre_dispatch=True) if way == "pre_dispatch" else dict(tracing_mode=way)
    traced = make_fx(step, **options)(case.tensors, decoys(case)[1:])
    leaves = tuple(case.leaves())
    value = traced(leaves, tuple(case.constants.values()))
    case.check(value, *torch.autograd.grad(value, leaves))


@each_way(["autograd", "func"], quick=["autograd", "func"] * 3, varied=["autograd"])
def test_a_traced_backward_pass_is_right_and_refuses_a_second_derivative(label, way):
    """Under torch.func the upstream gradient is a constant, so only what was saved leads back to
    the inputs. Under autograd make_fx detaches saved results, those of torch's own ops too."""
    case = example(label)
    function = case.function()

    def loss(*inputs, function=function):
        return function(*inputs)[-1].pow(1 if way == "func" else 2).sum()

    def gradients(*inputs):
        if way == "func":
            return torch.func.grad(loss, tuple(range(len(inputs))))(*inputs)
        return torch.autograd.grad(loss(*inputs), inputs)

    grads = make_fx(gradients)(*case.leaves())(*(leaves := case.leaves()))
    exact = [x.double() for x in case.tensors]
    _, *wanted = differentiate(loss, exact, function=case.function("plain"))
    assert_right(grads, wanted)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (grads[0].sum() + leaves[0].sum()).backward()
