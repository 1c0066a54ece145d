"""How many kernels each op would launch on a GPU, forward and backward, at OWSM-CTC's shape.

Nothing is computed. The ops run on meta tensors, which take a GPU's branches, with our launches
replaced by counters. A torch op counts once, unless it only allocates or makes a view.

    PYTHONPATH=tests/support python tests/backends/test_launches.py

prints the counts.
"""

import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cuda_host
import fastctc
from fastctc import backends
from fastctc._linear import layer, products
from fastctc.backends import cuda
from gpu_cases import kernel_modules

OWSM = dict(B=4, T=376, C=2_048, K=31, V=50_002, D=1_024, L=100)
# The most launches: of our kernels, of matrix products, and of torch's other ops.
LIMITS = {
    "ctc_loss": (8, 0, 0),
    "cross_entropy": (2, 0, 5),
    "linear_cross_entropy": (4, 6, 9),
    "linear_ctc_loss": (12, 7, 16),
    "self_conditioned_ctc": (10, 15, 32),
    "depthwise_conv1d": (3, 0, 0),
    "conv_gate": (5, 0, 1),
}
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
FREE |= {"_unsafe_view"}


def step_of(op, device, dtype, B, T, C, K, V, D, L):
    """Forward and backward with every gradient, given the upstream ones."""

    def floats(*shapes):
        return [torch.zeros(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]

    def integers(value, *shape):
        return torch.full(shape, value, device=device)

    tokens, frames = integers(1, B, T), integers(T, B)
    labels = (integers(1, B, L), frames, integers(L, B))
    head, biases = [(B, T, D), (V, D)], dict(linear_bias=(V,))
    shapes, rest, by_name, options = {
        "ctc_loss": ([(B, T, V)], labels, {}, dict(from_logits=True, batch_first=True)),
        "cross_entropy": ([(B, T, V)], [tokens], {}, dict(dim=-1)),
        "linear_cross_entropy": (head, [tokens], {}, {}),
        "linear_ctc_loss": (head, labels, biases, {}),
        "self_conditioned_ctc": ([*head, (D, V)], labels, biases | dict(cond_bias=(D,)), {}),
        "depthwise_conv1d": ([(B, T, C), (C, 1, K), (C,)], [], {}, dict(residual=True)),
        "conv_gate": (
            [(B, T, 2 * C), (C,), (C,), (C, 1, K), (C,)],
            [],
            {},
            dict(lengths=frames, activation="gelu", dropout_p=0.1),
        ),
    }[op]
    first, named = floats(*shapes), dict(zip(by_name, floats(*by_name.values()), strict=True))
    function, leaves = getattr(fastctc, op), [*first, *named.values()]
    loss = torch.ones((), device=device)
    upstream = [floats((B, T, C))[0].detach() if "conv" in op else loss]
    upstream += [floats((B, T, D))[0].detach()] * (op == "self_conditioned_ctc")
    return lambda: torch.autograd.grad(
        function(*first, *rest, **named, **options), leaves, upstream
    )


class TorchLaunches(TorchDispatchMode):
    """Lists torch's launches, those inside our ops included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        with self:
            if op.namespace == "fastctc":  # its real code, where meta tensors would get `shapes`
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if not (op.is_view or name in FREE):
            self.names.append(name)
        if name == "nonzero":  # as if every row counts
            return args[0].new_empty(args[0].numel(), args[0].dim(), dtype=torch.int64)
        return op(*args, **kwargs)


def stub_launches(patch, backend):
    """Makes the backend take any tensor and launch nothing. Returns a reader of its count."""
    patch.setattr(backends, "why_unavailable", lambda *_: None)
    patch.setattr(layer, "can_skip", lambda device, may_wait: may_wait)  # as on a GPU
    patch.setattr(products, "method_for", lambda *_: products.Method.WIDE)
    patch.setattr(products, "wide_product", lambda total, a, b, add: torch.mm(a, b))
    if backend == "cuda":
        host = cuda_host.module()
        patch.setenv("CUDA_HOST_ORDER", "none")
        patch.setattr(cuda.Cuda, "call", lambda _, f, x, *args: getattr(host, f)((0, 0), *args))
        log = ctypes.c_int64.in_dll(ctypes.CDLL(host.__file__), "cuda_host_log")
        return lambda: log.value
    pytest.importorskip("triton")
    backends.load("triton")
    grids = []
    for module in kernel_modules():
        patch.setattr(module, "launch", lambda kernel, grid, *_, **__: grids.append(grid))
    return lambda: sum(0 not in grid for grid in grids)


def count(op, backend, dtype=torch.bfloat16):
    """The three counts of `LIMITS`, and the names of torch's other ops."""
    step = step_of(op, "meta", dtype, **OWSM)
    with pytest.MonkeyPatch.context() as patch, fastctc.use_backend(backend):
        launches = stub_launches(patch, backend)
        patch.setattr(torch.Tensor, "data_ptr", lambda _: 1 << 20)  # null would mean "not given"
        before = launches()
        with TorchLaunches() as seen:
            step()
        others = [name for name in seen.names if name not in PRODUCTS]
        return (launches() - before, len(seen.names) - len(others), len(others)), others


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("op", LIMITS)
def test_launches(fresh_choice, op, backend):
    counts, others = count(op, backend)
    assert counts[0] >= 2  # one each way, or the counter misses them
    assert all(n <= limit for n, limit in zip(counts, LIMITS[op], strict=True)), (counts, others)


@pytest.mark.parametrize("op", ["linear_cross_entropy", "linear_ctc_loss"])
def test_a_warm_up_compiles_the_kernels_that_a_capture_needs(fresh_choice, monkeypatch, op):
    def variants(capturing):
        seen = set()

        def launch(kernel, grid, *args, **settings):
            kinds = tuple(getattr(arg, "dtype", type(arg)) for arg in args)
            seen.add((id(kernel), kinds, str(settings)))

        for module in kernel_modules():
            monkeypatch.setattr(module, "launch", launch)
        monkeypatch.setattr(layer, "can_skip", lambda device, may_wait: not capturing)
        step = step_of(op, "meta", torch.bfloat16, **OWSM)
        with fastctc.use_backend("triton"), TorchLaunches():
            step()
        return seen

    stub_launches(monkeypatch, "triton")
    assert variants(False) == variants(True) != set()


if __name__ == "__main__":
    for op in LIMITS:
        for backend in ("triton", "cuda"):
            counts, others = count(op, backend)
            print(f"{op} on {backend}: {counts}")
        print("   ", *others)
