"""The `device` fixture runs a test once per backend, and proves that this backend ran."""

import importlib.util
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
# Some releases of torch refuse cuBLAS under deterministic algorithms without this.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
sys.path.append(str(Path(__file__).parents[1]))  # for benchmarks/, devtools/ and gpu_check/
for variable in ("FASTCTC_BACKEND", "FASTCTC_CPU_ISA", "FASTCTC_DEBUG"):
    os.environ.pop(variable, None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the processes that tests start
    torch.set_num_threads(1)  # the workers fill the cores; tests of threading set their own count

import fastctc  # noqa: E402
from devtools import cuda_host  # noqa: E402
from devtools.cases.ctc import INTERPRETED  # noqa: E402
from devtools.interpreter import faster as fast_interpreter  # noqa: E402
from devtools.interpreter import fixes as interpreter_fixes  # noqa: E402
from fastctc import backends  # noqa: E402
from fastctc._linear import methods, plan, products, selection  # noqa: E402
from fastctc._verify import check  # noqa: E402
from fastctc.backends import choice, cpu, cuda  # noqa: E402
from fastctc.backends.base import COMPOSITES, KERNELS  # noqa: E402
from gpu_cases import forget_checks  # noqa: E402
from train_cases import make_inputs  # noqa: E402
from triton_only import is_only_in_triton  # noqa: E402

_FUSED = {"cpu": ["token_total", "token_chunk", "label_columns"], "triton": COMPOSITES}
HAS_TRITON = importlib.util.find_spec("triton") is not None
BACKENDS = [
    # Among these, avx2x16 is the AVX-512 build's 16-lane source, compiled for AVX2.
    *(f"cpu-{isa}" for isa in cpu.SUPPORTED),
    "triton",
    # The CUDA sources on the host, with threads in either order.
    *("cuda-forward", "cuda-reverse"),
    "reference",
    *("cuda-gpu", "reference-gpu") * GPU,
]

if HAS_TRITON and INTERPRETED:
    fast_interpreter.install()
    interpreter_fixes.install()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


_LONGEST = ("test_simulated_gpu.py", "test_gpu_check.py", "test_train_parallel.py")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="interpret the long Triton tests too")
    summary = "run only the tests whose `device` fixture is this backend"
    parser.addoption("--only-backend", action="append", choices=BACKENDS, help=summary)
    summary = "the GPU's index; by default the one after the current device, if there is another"
    parser.addoption("--gpu", type=int, help=summary)
    parser.addoption("--verify", action="store_true", help="leave the check on first use on")
    summary = "quick: the tests without the mark `release` (the default); release: those with it"
    parser.addoption("--tier", choices=["quick", "release", "all"], default="quick", help=summary)


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        backend = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        is_slow = item.get_closest_marker("release") or (backend == "cuda-reverse" and not only)
        tier = "release" if is_slow else "quick"
        if str(backend).startswith("cuda-") and is_only_in_triton(item.nodeid):
            return False
        return config.option.tier in (tier, "all") and backend in (only or [backend])

    only = config.option.only_backend
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    for item in items:
        if item.path.parent.name == "gpu" and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or the simulated one"))
    # The longest go first, so that no worker is left with one at the end.
    items.sort(key=lambda item: item.path.name not in _LONGEST)


def pytest_report_header():
    place = f"on the {torch.cuda.get_device_name()}" if GPU else "interpreted"
    return f"fastctc: {', '.join(BACKENDS)}; Triton {place}"


def pytest_configure(config):
    os.environ["FASTCTC_VERIFY"] = str(int(config.option.verify))  # or it would hide a wrong kernel
    config.addinivalue_line("markers", "long: takes minutes under Triton's interpreter")
    config.addinivalue_line("markers", "release: too slow for every change; see --tier")


_FINISHED = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield  # which raises if the test fails or skips
    item.stash[_FINISHED] = True
    return result


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """(backend, function) for each call into a backend, but for those of the check on first use."""
    seen = []
    for name in ("cpu", "cuda", "reference", *["triton"] * HAS_TRITON):
        backend = backends.load(name)
        for function in {*KERNELS, *_FUSED.get(name, ())}:
            if (real := getattr(backend, function, None)) is None:
                continue  # CUDA C++ leaves this kernel to Triton

            def spy(*args, key=(name, function), real=real):
                if threading.current_thread().name != check.THREAD:
                    seen.append(key)
                return real(*args)

            monkeypatch.setitem(vars(backend), function, spy)
    return seen


@pytest.fixture
def fresh_choice():
    """Forgets what is cached about backends and instruction sets, before and after the test."""

    def forget():
        choice.given_up.clear()
        for cache in (backends._resolve, backends.why_unavailable, choice.best, cpu.kernels):
            cache.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def checking(monkeypatch, tmp_path_factory, fresh_choice):
    """Turns the check on first use on, as on a new machine. It gives the cache's folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.delenv("FASTCTC_VERIFY")
    monkeypatch.setenv("FASTCTC_CACHE_DIR", str(folder))
    forget_checks()
    return folder


@pytest.fixture
def gpu(request):
    other = (torch.cuda.current_device() + 1) % torch.cuda.device_count()
    return torch.device("cuda", other if (index := request.config.option.gpu) is None else index)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch, calls, fresh_choice):
    """Selects a backend and gives its device. Fresh buffers are full of NaN meanwhile."""
    name, _, variant = request.param.partition("-")
    on_gpu = variant == "gpu" or (GPU and name == "triton")
    place = request.getfixturevalue("gpu") if on_gpu else torch.device("cpu")
    if name == "cpu":
        monkeypatch.setenv("FASTCTC_CPU_ISA", variant)
        assert cpu.kernels().name == variant
    if request.param == "cuda-gpu":
        if reason := cuda.why_unavailable(place):
            pytest.skip(reason)
    elif name == "cuda":
        on_host = cuda_host.caller()
        monkeypatch.setenv("CUDA_HOST_ORDER", variant)
        monkeypatch.setattr(cuda, "why_unavailable", lambda device: None)
        monkeypatch.setattr(cuda.Cuda, "call", on_host)
    # A CPU would compute all rows of a small head. A GPU never does that, and one build is enough.
    if name in ("triton", "cuda") or request.param == "cpu-baseline":
        request.getfixturevalue("skipping")
    if name == "triton":
        if not HAS_TRITON:
            pytest.skip("Triton is not installed")
        if (
            request.node.get_closest_marker("long")
            and INTERPRETED
            and not request.config.option.long
        ):
            pytest.skip("takes minutes under Triton's interpreter: pass --long")

    torch.use_deterministic_algorithms(True)
    with fastctc.use_backend(name):
        yield place
    torch.use_deterministic_algorithms(False)
    if request.node.stash.get(_FINISHED, False):
        assert {backend for backend, _ in calls} == {name}


@pytest.fixture
def skipping(monkeypatch):
    """Even a small head leaves out the rows that do not count."""
    monkeypatch.setattr(selection, "COPY_COST", 0)
    monkeypatch.setattr(selection, "PICKING_COST", 0)


@pytest.fixture
def chunk_rows(monkeypatch):
    """Sets the most rows that a chunk of an output layer may have."""

    def limit(rows):
        for kind in ("CPU", "GPU"):
            monkeypatch.setattr(plan, f"{kind}_ROWS", rows)
            monkeypatch.setattr(plan, f"{kind}_BYTES", 0)

    return limit


@pytest.fixture(params=["UPCAST", "ROUNDED", "WIDE"])
def half_products(request, monkeypatch):
    """Each way to make half-precision products. On a CPU, float32 stands in for the GPU's own."""
    method, real = methods.Method[request.param], methods.method_for

    def method_for(device, dtype):
        usual = dtype.itemsize > 2 or (method.name, dtype) == ("ROUNDED", torch.float16)
        return real(device, dtype) if usual else method

    def wide_product(total, a, b, add):
        assert (total.dtype, a.dtype.itemsize, b.dtype) == (torch.float32, 2, a.dtype)
        total.addmm_(a.float(), b.float(), beta=int(add))

    monkeypatch.setattr(methods, "method_for", method_for)
    monkeypatch.setattr(products, "_TILE_ELEMENTS", 1)
    if method.name == "WIDE" and not GPU:
        monkeypatch.setattr(methods, "wide_product", wide_product)
    return method


@pytest.fixture
def matmul():
    """torch's settings for a GPU's products, restored after the test."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision, settings.allow_fp16_accumulation
    yield settings
    settings.fp32_precision, settings.allow_fp16_accumulation = before


@pytest.fixture
def threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with the trainer's data and a small language model."""
    return make_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("FASTCTC_TEST_DATA"):
        pytest.skip("FASTCTC_TEST_DATA is not set")
    return Path(os.environ["FASTCTC_TEST_DATA"])
