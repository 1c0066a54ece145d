"""fastctc's direct launch gives the driver exactly what Triton's own launcher gives it.

In the mode "compile" the stub driver records the kernel, grid, block, shared memory, stream and
argument bytes. The mode "specialise" compiles nothing, and records the variant and its arguments.
"""

import gc
import inspect
import itertools
import random
import struct
from collections import Counter

import pytest
import torch

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.simulated_gpu.state import state
from fastctc._check import differentiable
from fastctc._core.examples import Maker
from gpu_cases import example, for_every_op, kernel_modules, moved, only_simulated, unload_kernels

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from fastctc.kernels.common import launch  # noqa: E402

pytestmark = only_simulated
in_both_modes = pytest.mark.parametrize(
    "compared", ["specialise", pytest.param("compile", marks=pytest.mark.release)], indirect=True
)
compiling = pytest.mark.parametrize("compared", ["compile"], indirect=True)
LAUNCH = launch.launch


@triton.jit(do_not_specialize=["free"])
def _kernel(out, rows, number, free, real, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32) + number + free + real
    if rows is not None:
        total += tl.load(rows[0] + tl.arange(0, BLOCK) * rows[1])
    tl.store(out + tl.arange(0, BLOCK), total)


class Compared:
    """In the place of `launch`: ours, then Triton's own, then ours again, which must be direct."""

    def __init__(self):
        self.by_triton, self.counts, self.kernels = 0, Counter(), set()

    def seen(self, start):
        before, state.launch = self.by_triton, None
        start()
        return state.launch, self.by_triton == before

    def __call__(self, kernel, grid, *args, **settings):
        def ours():
            LAUNCH(kernel, grid, *args, **settings)

        def theirs():
            with torch.cuda.device(args[0].device):
                kernel[grid](*args, **launch.options_for(settings, rocm=False))

        (first, reused), (wanted, _), (second, direct) = map(self.seen, (ours, theirs, ours))
        assert first == wanted == second, kernel
        assert direct, kernel
        assert (wanted is None) == (0 in grid)
        if wanted is not None:
            self.counts["reused" if reused else "new"] += 1
            self.kernels.add(wanted["kernel"])
        return wanted


@pytest.fixture
def compared(request, monkeypatch):
    def counted(*args, **kwargs):
        found.by_triton += 1
        return run(*args, **kwargs)

    def unload():
        unload_kernels()
        _kernel.device_caches.clear()

    found, run = Compared(), triton.JITFunction.run
    monkeypatch.setattr(state, "triton", request.param)
    monkeypatch.setattr(triton.JITFunction, "run", counted)
    for module in kernel_modules():
        if module is not launch:
            monkeypatch.setattr(module, "launch", found)
    unload()
    yield found
    unload()


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def far_apart(x):
    """A dimension of size 1 may have any stride, and then it takes no memory."""
    strides = [(1 << 32) + 16 if n == 1 else s for n, s in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, [*strides[:-1], x.stride(-1)])


def steps_of(op, device):
    """Forward and backward passes, whose arguments differ in all that Triton specialises on."""

    def step(sizes=None, view=lambda x: x, **changes):
        call = moved(example(op, sizes), device)
        leaves = [view(x).requires_grad_() for x in call.inputs]
        options = {k: view(v) if torch.is_tensor(v) else v for k, v in call.options.items()}

        def run():
            results = differentiable(call.op(*leaves, **options, **changes))
            upstream = [view(torch.ones_like(x)) if x.dim() else None for x in results]
            torch.autograd.backward(results, upstream)

        return run

    parameters = inspect.signature(getattr(fastctc, op)).parameters
    tiny = AUTOGRAD_OPS[op].sizes[0]
    ones = {name: 2 if name == "V" else 1 for name in tiny}  # a label needs a second class
    # Kernel sizes are compiled in, which takes long and shows nothing more.
    sixteens = {name: size if name == "K" else 16 for name, size in tiny.items()}
    wide = {"ignore_index": -1 << 40} if "ignore_index" in parameters else {}
    optional = [name for name, given in parameters.items() if given.default is None]
    return [
        step(),
        step(sixteens),
        step(sixteens, misaligned),
        step(sixteens | {name: 17 for name in tiny if name != "K"}),
        step(ones),
        step(ones, far_apart, **wide),
        lambda: without(op, optional, device),
    ]


def without(op, names, device):
    arguments = AUTOGRAD_OPS[op].example(
        Maker(device, torch.float32), *AUTOGRAD_OPS[op].sizes[0].values()
    )
    arguments |= dict.fromkeys((arguments.keys() - {"teacher_weight"}) & {*names})
    function, first = getattr(fastctc, op), arguments[AUTOGRAD_OPS[op].differentiable[0]]
    with torch.no_grad():
        function(**arguments)
    first.requires_grad_()
    results = function(**arguments)
    (results[0] if isinstance(results, tuple) else results).sum().backward()


@for_every_op
@in_both_modes
def test_every_op(gpu, compared, op):
    steps = steps_of(op, gpu)
    with fastctc.use_backend("triton"), torch.cuda.stream(torch.cuda.Stream(gpu)):
        for order in (steps, steps[::-1]):
            launch._variants.clear()
            for step in order:
                step()
        new = compared.counts["new"]
        for step in steps:  # on other memory than the launches that were remembered
            step()
    assert compared.counts["new"] == new
    assert compared.counts["reused"] >= 2 * len(steps)
    assert len(compared.kernels) > 2


@in_both_modes
def test_every_kind_of_argument_in_any_order(compared):
    def variations(device):
        x = torch.empty(64, device=device)
        usual = dict(out=x, rows=(x, 2), number=3, free=3, real=0.5, BLOCK=32)
        numbers = [0, 1, 16, 17, -1, -16, (1 << 31) - 1, 1 << 31, (1 << 32) + 1, -1 << 40, 1 << 63]
        changes = dict(
            out=[x[1:], x[4:], x.bfloat16(), x.bfloat16()[4:]],
            rows=[None, (x[1:], 2), (x, 1), (x, 16), (x, 1 << 32), (x.half(), 2)],
            number=[*numbers, True, 1.0],
            free=numbers,
            real=[1.0, 1, 16.0],
            BLOCK=[64],
            num_warps=[1],
            maxnreg=[None, 64],
        )
        return [usual, *(usual | {k: v} for k, values in changes.items() for v in values)]

    cases, grids = [*variations("cuda:0"), *variations("cuda:1")], [(1,), (3, 2), (2, 3, 4), (0,)]
    for seed in range(4):
        launch._variants.clear()
        random.Random(seed).shuffle(cases)
        for case, grid in zip(cases, itertools.cycle(grids)):
            values = list(case.items())
            compared(_kernel, grid, *(value for _, value in values[:5]), **dict(values[5:]))
    assert compared.counts["reused"] > 0


@compiling
def test_what_the_driver_sees(gpu, compared):
    x, stream = torch.empty(64, device=gpu), torch.cuda.Stream(gpu)
    with torch.cuda.stream(stream):
        seen = [
            compared(_kernel, (3, 2), out, None, 1 << 40, 7, 0.5, BLOCK=32, num_warps=2)
            for out in (x, x[1:], x[4:])
        ]
    assert seen[0]["kernel"] == seen[2]["kernel"] != seen[1]["kernel"]
    assert compared.counts == {"new": 2, "reused": 1}
    last = seen[2]
    assert (last["grid"], last["block"]) == ([3, 2, 1], [64, 1, 1])
    assert last["stream"] == stream.cuda_stream
    assert last["arguments"][:24] == struct.pack("Qqif", x[4:].data_ptr(), 1 << 40, 7, 0.5)


@pytest.mark.parametrize("compared", ["specialise"], indirect=True)
def test_an_instrumented_variant_is_neither_skipped_nor_remembered(gpu, compared, monkeypatch):
    x = torch.empty(64, device=gpu)
    plain, _ = compared.seen(lambda: start(x))
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.compilation, "instrumentation_mode", "consan")
        assert not compared.seen(lambda: start(x))[1]
    assert compared.seen(lambda: start(x)) == (plain, True)


def start(x):
    LAUNCH(_kernel, (1,), x, None, 1 << 40, 7, 0.5, BLOCK=32, num_warps=2)


@compiling
def test_the_shortcut_passes_the_python_around_the_c_launcher(gpu, compared):
    start(torch.empty(64, device=gpu))
    ((function, *_, compiled),) = launch._variants.values()
    assert function is compiled.run.launch


@compiling
def test_a_kernel_stays_loaded_when_triton_forgets_it(gpu, compared):
    x = torch.empty(64, device=gpu)
    first, _ = compared.seen(lambda: start(x))
    _kernel.device_caches.clear()
    gc.collect()
    assert compared.seen(lambda: start(x)) == (first, True)


@compiling
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profiler_sees_every_launch(gpu, compared, hook):
    x, seen, chain = torch.empty(64, device=gpu), [], getattr(triton.knobs.runtime, hook)
    start(x)
    chain.add(seen.append)
    try:
        start(x)
    finally:
        chain.remove(seen.append)
    assert [details.get()["name"] for details in seen] == ["_kernel"]
    assert compared.seen(lambda: start(x))[1]
