"""A GPU's kernels are checked before they are trusted."""

import gc
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.simulated_gpu.state import tensors_in
from fastctc import backends
from fastctc._verify import check, gate, passes
from fastctc._verify.gate import KernelError
from fastctc._verify.trials import TRIALS
from fastctc.backends.base import COMPOSITES, KERNELS
from gpu_cases import (
    assert_matches_plain,
    capture,
    example,
    for_every_op,
    forget_checks,
    moved,
    never_waiting,
    only_simulated,
    step_of,
)
from subprocesses import environment

pytestmark = [pytest.mark.usefixtures("checking"), pytest.mark.filterwarnings("error:.*fastctc")]


@pytest.fixture
def trials(monkeypatch):
    """The primitive of each check that has run."""
    seen, run = [], check._run_trials

    def watched(call, variant):
        seen.append(call.primitive)
        return run(call, variant)

    monkeypatch.setattr(check, "_run_trials", watched)
    return seen


def plant(monkeypatch, backend, primitive, spoil=lambda x: x.mul_(1.01)):
    """After its launches, the primitive spoils the floats that it has changed or returned."""
    real = getattr(backends.load(backend), primitive)

    def wrong(*arguments):
        given = [x for x in tensors_in(arguments) if x.is_floating_point()]
        before = [x.clone() for x in given]
        returned = real(*arguments)
        pairs = zip(given, before, strict=True)
        changed = [x for x, old in pairs if not torch.equal(x.nan_to_num(), old.nan_to_num())]
        for x in [*changed, *filter(torch.is_floating_point, tensors_in(returned))]:
            spoil(x.data)
        return returned

    monkeypatch.setitem(vars(backends.load(backend)), primitive, wrong)


def warnings_of_two_steps(op, device):
    call = example(op)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches_plain(step_of(moved(call, device))(), op, call)
    return [str(warning.message) for warning in caught]


def test_every_primitive_has_trials():
    assert TRIALS.keys() == {*KERNELS, *COMPOSITES}


WRONG = [
    ("ctc_loss", "ctc_forward"),
    ("ctc_loss", "row_gradient"),
    ("cross_entropy", "token_total"),
    ("cross_entropy", "token_gradient"),
    ("linear_cross_entropy", "token_chunk"),
    ("linear_cross_entropy", "rescale"),
    ("linear_log_probs", "token_chunk"),
    ("distillation_loss", "divergence"),
    ("linear_distillation_loss", "divergence_gradient"),
    ("linear_ctc_loss", "label_layer"),
    ("linear_ctc_loss", "ctc_chunk"),
    ("self_conditioned_ctc", "ctc_chunk"),
    ("subsample_conv2d", "subsample_forward"),
    ("subsample_conv2d", "subsample_backward"),
    ("rnnt_loss", "cell_scores"),
    ("rnnt_loss", "transducer_lattice"),
    ("rnnt_loss", "cell_gradient"),
    ("linear_rnnt_loss", "joiner_rows"),
    ("linear_rnnt_loss", "joiner_gradient"),
    ("depthwise_conv1d", "conv_forward"),
    ("glu_conv1d", "conv_backward"),
    ("conv_gate", "conv_backward"),
]


def test_each_op_gets_a_wrong_kernel():
    assert {op for op, _ in WRONG} == AUTOGRAD_OPS.keys()


@pytest.mark.parametrize(("op", "primitive"), WRONG)
def test_a_wrong_kernel_gives_the_right_result_and_one_warning(gpu, monkeypatch, op, primitive):
    plant(monkeypatch, "triton", primitive)
    warning, *others = warnings_of_two_steps(op, gpu)
    # CUDA C++ has only some of distillation's kernels, so that falls back to two backends.
    assert len(others) == ("distillation" in op)
    assert f"a triton kernel of fastctc.{op} failed its check" in warning
    assert f"{primitive} has " in warning
    assert "Please report this message" in warning
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # other ops may fall back to another backend
        assert fastctc.available_backends(gpu)[0] != "triton"


def test_a_wrong_alignment(gpu, monkeypatch):
    plant(monkeypatch, "triton", "align")
    x, targets = torch.randn(2, 9, 5), torch.randint(1, 5, (2, 3))
    with pytest.warns(RuntimeWarning) as caught:
        path, scores = fastctc.forced_align(x.to(gpu), targets)
    assert ["fastctc.forced_align failed" in str(w.message) for w in caught] == [True]
    exact_path, exact_scores = fastctc.forced_align(x.double(), targets)
    assert torch.equal(path.cpu(), exact_path)
    assert torch.equal(scores.cpu(), exact_scores.float())


def test_without_the_check_the_wrong_kernel_shows(gpu, monkeypatch, trials):
    monkeypatch.setenv("FASTCTC_VERIFY", "0")
    plant(monkeypatch, "triton", "row_gradient")
    with pytest.raises(AssertionError):
        warnings_of_two_steps("ctc_loss", gpu)
    assert trials == []


def test_one_wrong_element_among_small_ones(gpu, monkeypatch):
    """A softmax's entries are far smaller than the label's, in bfloat16 too."""
    plant(monkeypatch, "triton", "token_gradient", lambda grad: grad[0, 0, -1].mul_(1.1))
    x = torch.randn(4, 5_003, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="token_gradient has 1 of"):
        fastctc.cross_entropy(x, torch.arange(4)).backward()


def test_a_kernel_whose_last_bits_vary(gpu, monkeypatch):
    factors = iter([1, 1 + 2**-22])
    plant(monkeypatch, "triton", "row_gradient", lambda grad: grad.mul_(next(factors)))
    (warning,) = warnings_of_two_steps("ctc_loss", gpu)
    assert "differs from one run to the next" in warning


@only_simulated
def test_the_backend_that_takes_over_is_checked_too(gpu, monkeypatch):
    for backend in ("triton", "cuda"):
        plant(monkeypatch, backend, "row_gradient")
    first, second = warnings_of_two_steps("ctc_loss", gpu)
    assert "falls back to its cuda backend" in first
    assert "falls back to its slow reference" in second
    assert "a cuda kernel of fastctc.ctc_loss failed" in second


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_named_backend_raises_and_stores_nothing(gpu, monkeypatch, checking, backend):
    plant(monkeypatch, backend, "conv_forward")
    for _ in range(2):
        with fastctc.use_backend(backend), pytest.raises(KernelError, match="glu_conv1d failed"):
            step_of(moved(example("glu_conv1d"), gpu))()
    assert not list(checking.rglob("*"))


@for_every_op
def test_later_calls_do_not_even_ask(gpu, trials, monkeypatch, op):
    from fastctc.kernels.common import launch

    step = step_of(moved(example(op), gpu))
    step()
    assert trials
    monkeypatch.setattr(check, "check", None)
    if launch._shortcut is not None:
        monkeypatch.setattr(gate, "admit", None)
    assert_matches_plain(step(), op, example(op))


PROGRAM = """
import torch, fastctc
from fastctc._verify import check
run, count = check._run, []
check._run = lambda *arguments: count.append(run(*arguments))
for backend in fastctc.available_backends("cuda")[:-1]:
    x = torch.randn(3, 5, device="cuda", requires_grad=True)
    with fastctc.use_backend(backend):
        fastctc.cross_entropy(x, torch.arange(3)).backward()
print(len(count))
"""


@pytest.mark.release
def test_a_second_process_skips_what_has_passed():
    command = [sys.executable, "-c", PROGRAM]
    first, second = (int(subprocess.check_output(command, env=environment())) for _ in range(2))
    assert first >= 2
    assert second == 0


def cross_entropy_on(device, **options):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    fastctc.cross_entropy(x, torch.arange(3), **options).backward()


def test_a_pass_holds_for_any_value_of_an_option(gpu, trials):
    cross_entropy_on(gpu, softcap=30.0, label_smoothing=0.1)
    forget_checks()
    trials.clear()
    cross_entropy_on(gpu, softcap=1e-3, label_smoothing=0.7)
    assert trials == []
    cross_entropy_on(gpu)
    assert trials == ["token_total", "token_gradient"]


@pytest.mark.parametrize("change", ["gpu", "driver", "torch", "triton", "source", "damage"])
def test_a_pass_holds_only_for_its_setup(gpu, trials, monkeypatch, checking, change):
    cross_entropy_on(gpu)
    forget_checks()
    changes = {
        "gpu": (torch.cuda, "get_device_name", lambda device: "another"),
        "driver": (passes, "_driver_version", lambda: "another"),
        "torch": (torch, "__version__", "another"),
        "triton": (sys.modules["triton"], "__version__", "3.99"),
        "source": (passes, "source_digest", lambda pattern: "another"),
    }
    if change == "damage":
        for path in checking.glob("*/*"):
            path.write_bytes(path.read_bytes()[:7] + b"\xff")
    else:
        monkeypatch.setattr(*changes[change])
    for _ in range(2):
        cross_entropy_on(gpu)
        forget_checks()
    assert trials == ["token_total", "token_gradient"] * 2


def test_a_cache_that_cannot_be_written_costs_a_check_in_each_process(gpu, trials, checking):
    (checking / "checked").touch()
    cross_entropy_on(gpu)
    cross_entropy_on(gpu)
    forget_checks()
    cross_entropy_on(gpu)
    assert trials == ["token_total", "token_gradient"] * 2


def test_running_out_of_memory_postpones_it(gpu, trials, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(check, "copy_to", exhausted)
        assert warnings_of_two_steps("ctc_loss", gpu) == []
    plant(monkeypatch, "triton", "row_gradient")
    assert len(warnings_of_two_steps("ctc_loss", gpu)) == 1


def test_a_postponed_check_keeps_no_memory(gpu, monkeypatch):
    def exhausted(device, arguments):
        held.append(weakref.ref(arguments[0].x))
        raise torch.OutOfMemoryError("CUDA out of memory")

    x = torch.randn(1, 5, 4, device=gpu)
    held = [weakref.ref(x)]
    monkeypatch.setattr(check, "copy_to", exhausted)
    gc.disable()
    try:
        fastctc.depthwise_conv1d(x, torch.randn(4, 1, 3, device=gpu))
        del x
        assert [tensor() for tensor in held] == [None, None]
    finally:
        gc.enable()


def test_an_error_in_the_check_says_how_to_go_on(gpu, monkeypatch):
    monkeypatch.setattr(check, "copy_to", None)
    with pytest.raises(RuntimeError, match=r"cross_entropy's kernels.*FASTCTC_VERIFY=0"):
        cross_entropy_on(gpu)


def test_it_stays_off_the_other_gpus(gpu, monkeypatch):
    """Leaving a stream's block starts CUDA on the device that was current before it."""

    def watched(stream):
        current.append(torch.cuda.current_device())
        return real(stream)

    current, real = [], torch.cuda.stream
    monkeypatch.setattr(torch.cuda, "stream", watched)
    cross_entropy_on(gpu)
    assert set(current) == {gpu.index}


def test_an_evaluation_checks_the_sweep_that_training_shares(gpu, monkeypatch):
    def wrong(problem, out):
        real(problem, out)
        if out.posterior is not None:
            out.posterior.mul_(1.01)

    real = backends.load("triton").ctc_forward
    monkeypatch.setitem(vars(backends.load("triton")), "ctc_forward", wrong)
    call = moved(example("ctc_loss"), gpu)
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="ctc_forward has"):
        call(*call.inputs)


def test_a_tiny_call_along_time_is_checked_on_several_tiles(gpu, monkeypatch):
    from fastctc.kernels.conv import along_time

    def watched(problem, *rest):
        frames.append(problem.x.shape[1])
        return real(problem, *rest)

    frames, real = [], along_time.forward
    monkeypatch.setattr(along_time, "forward", watched)
    fastctc.causal_conv1d_fn(torch.randn(1, 64, 16, device=gpu), torch.randn(64, 4, device=gpu))
    assert max(frames) > 256


def test_a_variant_that_no_trial_takes_is_not_stored(gpu, monkeypatch, checking):
    monkeypatch.setitem(TRIALS, "conv_forward", lambda *_: ())
    x, weight = torch.randn(1, 5, 4, device=gpu), torch.randn(4, 1, 3, device=gpu)
    with pytest.warns(RuntimeWarning, match="no small problem takes") as caught:
        results = [fastctc.depthwise_conv1d(x, weight) for _ in range(2)]
    assert torch.equal(*results)
    assert (len(caught), list(checking.rglob("*"))) == (1, [])


def test_nothing_in_the_calling_thread_notices(gpu, trials):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    def watched_step():
        seen.clear()
        torch.manual_seed(0)
        leaves = call.leaves()
        with torch.autocast("cuda", torch.bfloat16), Watcher(), never_waiting():
            out = checkpoint(call.op, *leaves, **call.options, dropout_p=0.5, use_reentrant=False)
        gradients = torch.autograd.grad(out, leaves, torch.ones_like(out))
        states = torch.get_rng_state(), torch.cuda.get_rng_state(gpu)
        return [out, *gradients, *states], list(seen)

    call, seen = moved(example("conv_gate"), gpu), []
    assert fastctc.available_backends(gpu)[0] == "triton"
    first, first_ops = watched_step()
    assert trials == ["conv_forward", "conv_backward"]
    second, second_ops = watched_step()
    assert all(map(torch.equal, first, second))
    assert first_ops == second_ops


def test_threads_that_start_together_check_once(gpu, trials):
    def step(_):
        together.wait()
        return fastctc.cross_entropy(x, target)

    together = threading.Barrier(3)
    x, target = torch.randn(3, 5, device=gpu), torch.arange(3, device=gpu)
    assert fastctc.available_backends(gpu)[0] == "triton"
    with torch.cuda.device(gpu), ThreadPoolExecutor(3) as pool:
        losses = [float(loss) for loss in pool.map(step, range(3))]
    assert losses == pytest.approx([float(torch.nn.functional.cross_entropy(x, target))] * 3)
    assert trials == ["token_total"]


@for_every_op
@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=pytest.mark.release)])
def test_a_warm_up_checks_all_that_a_capture_needs(gpu, backend, op):
    with fastctc.use_backend(backend):
        graph, results = capture(step_of(moved(example(op), gpu)), gpu)
    graph.replay()
    assert_matches_plain(results, op, example(op))


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_warm_up_checks_the_sweep_for_the_longest_target_possible(gpu, backend):
    """A capture cannot read the lengths of concatenated targets."""
    x, targets = torch.randn(140, 4, 5, device=gpu), torch.ones(160, dtype=torch.int64, device=gpu)
    lengths = [torch.full((4,), n, device=gpu) for n in (140, 40)]
    with fastctc.use_backend(backend):
        graph, loss = capture(lambda: fastctc.ctc_loss(x, targets, *lengths), gpu)
    graph.replay()
    wanted = torch.nn.functional.ctc_loss(x, targets, *lengths)
    assert float(loss) == pytest.approx(float(wanted), rel=1e-5)


def test_an_unchecked_capture_warns(gpu, trials):
    x, target = torch.randn(3, 5, device=gpu), torch.arange(3, device=gpu)

    def step():
        return fastctc.cross_entropy(x, target)

    with gate.opened():
        step()
    warned = pytest.warns(RuntimeWarning, match="has not been checked on this GPU")
    with torch.cuda.device(gpu), warned, torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()
    assert trials == []
    step()
    assert trials == ["token_total"]
