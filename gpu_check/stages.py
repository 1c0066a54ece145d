"""What each stage runs."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial

from gpu_check.session import MAY_SKIP, ROOT, Failure, OutOfTime, Session, Unavailable

_BACKENDS = {"triton": "triton", "cuda": "cuda-gpu"}  # and their names in the tests
_GRAPHS = [
    "tests/contract/gpu/test_graphs.py",
    "tests/contract/gpu/test_conv_graphs.py",
    "tests/contract/gpu/test_warm_up.py",
    "tests/backends/gpu/test_gating_kernels.py",
    "tests/backends/gpu/test_wide_products.py",
    "tests/backends/gpu/test_align_kernels.py",
]
# These follow the table of ops, so a new op is in every stage that runs them.
_CONTRACT = ["tests/contract", "--ignore=tests/contract/gpu"]
CONFORMANCE = [
    *_CONTRACT,
    "tests/ops",
    "tests/backends",
    "--ignore=tests/backends/gpu",
    "--ignore=tests/ops/common/test_distributed.py",
    "--ignore=tests/ops/tokens/test_sharded.py",
    "--ignore=tests/ops/ctc/test_real_speech.py",
    "--ignore=tests/ops/align/test_real_alignment.py",
]
_SANITIZED = {
    "memcheck": [
        *_CONTRACT,
        "tests/ops/align/test_forced_align.py",
        "tests/ops/common/test_rows.py",
        "tests/ops/conv/test_conv_conformance.py",
        "tests/ops/conv/test_conv_dropout.py",
        "tests/ops/conv/test_conv_gating.py",
        "tests/ops/conv/test_subsample_conv2d.py",
        "tests/ops/ctc/test_ctc_conformance.py",
        "tests/ops/ctc/test_linear_ctc.py",
        "tests/ops/tokens/test_ce_conformance.py",
        "tests/ops/tokens/test_distillation_loss.py",
        "tests/ops/tokens/test_linear_ce.py",
        "tests/ops/tokens/test_linear_log_probs.py",
        "tests/ops/transducer/test_linear_rnnt_loss.py",
        "tests/ops/transducer/test_rnnt_loss.py",
        *("-k", "not (random or any_combination or offsets_past)"),
    ],
    # It is far slower, so these are few tests that reach every use of shared memory.
    "racecheck": [
        "tests/contract/test_backends_agree.py::test_a_second_run_gives_the_same_bits",
        "tests/ops/tokens/test_ce_conformance.py::test_wide_rows_at_every_alignment",
        "tests/ops/conv/test_conv_conformance.py::test_depthwise",
        "tests/ops/conv/test_conv_conformance.py::test_gate",
        "tests/ops/conv/test_conv_conformance.py::test_more_tiles_than_partial_sums",
        "tests/ops/conv/test_conv_conformance.py::test_several_tiles_and_strips_with_nan_in_the_padding",
        "tests/ops/conv/test_conv_conformance.py::test_wide_frames",
        "tests/ops/conv/test_conv_gating.py::test_an_initial_state",
        "tests/ops/conv/test_conv_gating.py::test_each_document_is_as_if_alone_and_nan_stays_in_it",
        "tests/ops/conv/test_conv_gating.py::test_glu_masks_its_input_but_not_its_result",
        "tests/backends/test_conv_kernels.py::test_cudas_blocks",
        "tests/ops/ctc/test_ctc_conformance.py::test_equals_torch_and_never_uses_padding",
        "tests/ops/ctc/test_ctc_conformance.py::test_many_labels_with_and_without_repeats",
        "tests/ops/align/test_forced_align.py::test_a_ragged_batch_never_uses_its_padding",
        "tests/ops/tokens/test_linear_ce.py::test_half_precision_on_every_backend",
        "tests/ops/ctc/test_linear_ctc.py::test_half_precision_on_every_backend",
        "tests/ops/tokens/test_linear_log_probs.py::test_wide_rows_whose_top_keeps_rising",
        "tests/ops/common/test_rows.py::test_more_columns_than_a_block",
        "tests/ops/transducer/test_transducer_bound.py::test_a_thin_band_takes_few_cells",
    ],
}
_CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
_LIBRARY_KERNELS = ("at6native", "at_cuda_detail", "cublas", "cudnn", "cutlass", "gemm", "nvjet")
_ONE_ROW_EACH = ["-k", "bfloat16 and not (B32-T376 or V50257)", "--no-plots"]
_CONVOLUTIONS = ["conv-merge", "conv-gate", "glu-conv", "causal-conv"]
_HEADLINE = [
    "ctc-char",
    "ctc-owsm",
    "ce-llama",
    *_CONVOLUTIONS,
    "linear-ctc",
    "linear-ce",
    "log-probs",
    "self-conditioned",
]
BENCHMARKS = {
    "headline": [*_HEADLINE, "align-batch", *_ONE_ROW_EACH],
    "ctc": ["ctc-*"],
    "align": ["align-*"],
    "conv": ["conv-*", "*-conv", "subsampl*"],
    "heads": ["linear-ctc", "self-conditioned"],
    "scaling": ["memory", "scaling-*", "wide"],
    "step": ["owsm-step", "patch", "patch-memory", "conformer-module", "steps"],
}
# Cross-entropy's stage takes every workload that no other names, and so a new op's too.
_ELSEWHERE = [name for stage, names in BENCHMARKS.items() if stage != "headline" for name in names]
BENCHMARKS["ce"] = ["--without", *_ELSEWHERE]


def build(session: Session) -> str:
    """In place, so that nothing is installed or downloaded."""
    if session.dry and any(ROOT.glob("fastctc/_cpu.*.so")):
        return "the modules are there already"
    session.run([sys.executable, "setup.py", "build_ext", "--inplace"])
    if not any(ROOT.glob("fastctc/_cuda.*.so")):
        if session.dry:
            return "only the CPU's module was built"
        raise Failure("the CUDA C++ module was not built; the stages for Triton can still run")
    return "both modules were built"


def kernels(session: Session) -> str:
    """`fastctc check` runs every kernel beside float64, in each dtype."""
    failed: list[str] = []
    for backend in ("cuda", "triton"):  # the second has to compile, and may use up the time
        try:
            session.python("fastctc", "check", FASTCTC_BACKEND=backend)
        except OutOfTime:
            if not failed:
                raise
            break
        except Failure:
            failed.append(backend)
    if failed:
        raise Failure(f"`fastctc check` failed on {' and '.join(failed)}")
    return "`fastctc check` agrees with float64 on both backends"


def conformance(backend: str, session: Session) -> str:
    return session.tests([*CONFORMANCE, f"--only-backend={_BACKENDS[backend]}"], workers=16)


def gpu_tests(files: list[str], session: Session, may_skip: float = 0) -> str:
    return session.tests(files, workers=8, may_skip=may_skip)


def _require_sanitizer(session: Session) -> None:
    """Some machines lack it, and on some it refuses the device."""
    trial = "import torch; torch.ones(1, device='cuda').item()"
    try:
        session.run(["compute-sanitizer", "--report-api-errors", "no", sys.executable, "-c", trial])
    except OutOfTime:
        raise
    except Failure as failure:
        raise Unavailable(f"compute-sanitizer cannot run even torch here: {failure}") from None
    if _CLEAN["memcheck"] not in session.output():
        raise Unavailable("compute-sanitizer reports errors even for torch alone")


def sanitize(tool: str, backend: str, session: Session) -> str:
    arguments = [*_SANITIZED[tool], f"--only-backend={_BACKENDS[backend]}"]
    if session.dry:  # the conformance stages run these tests
        session.python("pytest", *arguments, "--tier=all", "--collect-only", "-q")
        return "its tests were collected; there is no sanitizer in a simulation"
    _require_sanitizer(session)
    launcher = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "86"]
    # Libraries probe the driver with calls that fail, and a failure of ours raises anyway.
    launcher += ["--target-processes", "all", "--report-api-errors", "no"]
    variables = {}
    if tool == "memcheck":
        launcher += ["--padding", "256"]
        # With torch's cache, a stray access would land in memory that the process owns.
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    for name in _LIBRARY_KERNELS:
        launcher += ["--kernel-name-exclude", f"kns={name}"]
    outcome = session.tests(arguments, workers=4, launcher=launcher, may_skip=MAY_SKIP, **variables)
    if _CLEAN[tool] not in session.output():
        raise Failure(f"compute-sanitizer did not say '{_CLEAN[tool]}'")
    return outcome


def train(session: Session) -> str:
    options = ["--small"] if session.dry else []
    session.python("gpu_check.curves", *options)
    outcome = "the model's curves follow torch's"
    needed = ("numpy", "tqdm", "av", "soxr", "rapidfuzz")
    if absent := [name for name in needed if importlib.util.find_spec(name) is None]:
        return f"{outcome}; the trainer's command did not run, for lack of {', '.join(absent)}"
    session.python("gpu_check.trainer", str(session.scratch), "2" if session.dry else "10")
    return f"{outcome}, and the trainer's command ran"


def bench(name: str, session: Session) -> str:
    options = ["--device=cuda", "--strict", f"--out={session.folder}"]
    if session.dry:
        options.append("--tiny=gpu")
        if name != "ctc":
            options.append("--no-plots")
    session.python("benchmarks", *BENCHMARKS[name], *options)
    return "on tiny shapes" if session.dry else "every target was met"


STAGES: dict[str, Callable[[Session], str]] = {
    "build": build,
    "kernels": kernels,
    **{f"conformance-{name}": partial(conformance, name) for name in _BACKENDS},
    "sync-and-graphs": partial(gpu_tests, _GRAPHS),
    "compile": partial(gpu_tests, ["tests/contract/gpu/test_compile.py"]),
    "nccl": partial(gpu_tests, ["tests/train/gpu/test_nccl.py", "tests/patch/gpu"], may_skip=0.8),
    "train": train,
    **{
        f"{tool}-{name}": partial(sanitize, tool, name) for tool in _SANITIZED for name in _BACKENDS
    },
    **{f"bench-{name}": partial(bench, name) for name in BENCHMARKS},
}
