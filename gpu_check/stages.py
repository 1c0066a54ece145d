"""What each stage runs, and what a dry run does in its place."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial

from gpu_check.session import Failure, Session

# Each GPU backend's name in the tests, and the one that stands for it on a CPU.
_BACKENDS = {"triton": ("triton", "triton"), "cuda": ("cuda-gpu", "cuda-forward")}
_PROMISES = ["tests/test_gpu.py", "tests/test_conv_gpu.py"]
_NO_KERNEL_TESTS = ["patch", "train", "distributed", "docs", "real_speech", "gpu", "conv_gpu"]
_NO_KERNEL_TESTS += ["benchmarks"]
_CONFORMANCE = ["tests", *(f"--ignore-glob=tests/test_{name}*" for name in _NO_KERNEL_TESTS)]
_SANITIZED = {
    "memcheck": [
        *(f"tests/test_{name}_conformance.py" for name in ("ce", "conv", "ctc")),
        *(f"tests/test_{name}.py" for name in ("rows", "conv_dropout", "linear_ce", "linear_ctc")),
        *("-k", "not (random or any_combination or offsets_past)"),
    ],
    # It is far slower, so these are few tests that reach every use of shared memory.
    "racecheck": [
        "tests/test_ce_conformance.py::test_wide_rows_at_every_alignment",
        "tests/test_conv_conformance.py::test_depthwise",
        "tests/test_conv_conformance.py::test_gate",
        "tests/test_conv_conformance.py::test_more_tiles_than_partial_sums",
        "tests/test_conv_conformance.py::test_several_tiles_and_strips_with_nan_in_the_padding",
        "tests/test_conv_conformance.py::test_wide_frames",
        "tests/test_ctc_conformance.py::test_equals_torch_and_never_uses_padding",
        "tests/test_ctc_conformance.py::test_many_labels_with_and_without_repeats",
        "tests/test_linear_ce.py::test_half_precision_on_every_backend",
        "tests/test_linear_ctc.py::test_half_precision_on_every_backend",
        "tests/test_rows.py::test_more_columns_than_a_block",
    ],
}
_CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
_LIBRARY_KERNELS = ("at6native", "at_cuda_detail", "cublas", "cudnn", "cutlass", "gemm", "nvjet")
BENCHMARKS = {
    "ctc": ["ctc-*"],
    "ce": ["ce-llama", "linear-ce"],
    "conv": ["conv-*"],
    "heads": ["linear-ctc", "self-conditioned"],
    "scaling": ["memory", "scaling-*"],
    "step": ["owsm-step", "patch"],
}


def build(session: Session) -> str:
    """In place, so that nothing is installed or downloaded."""
    if session.dry:
        session.python("fastctc", "--version")
        return "nothing was compiled"
    session.run([sys.executable, "setup.py", "build_ext", "--inplace"])
    failed = []
    for backend in _BACKENDS:
        try:
            session.run([sys.executable, "-m", "fastctc", "check"], FASTCTC_BACKEND=backend)
        except Failure:
            failed.append(backend)
    if failed:
        raise Failure(f"`fastctc check` failed on {' and '.join(failed)}")
    return "`fastctc check` passed on both backends"


def _only(backend: str, session: Session) -> str:
    return f"--only-backend={_BACKENDS[backend][session.dry]}"


def conformance(backend: str, session: Session) -> str:
    return session.tests([*_CONFORMANCE, _only(backend, session)], workers=8)


def sanitize(tool: str, backend: str, session: Session) -> str:
    launcher = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "86"]
    # Libraries probe the driver with calls that fail, and a failure of ours raises anyway.
    launcher += ["--target-processes", "all", "--report-api-errors", "no"]
    launcher += ["--padding", "256"] * (tool == "memcheck")
    for name in _LIBRARY_KERNELS:
        launcher += ["--kernel-name-exclude", f"kns={name}"]
    # With torch's cache, a stray access would land in memory that the process owns.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
    arguments = [*_SANITIZED[tool], _only(backend, session)]
    outcome = session.tests(arguments, workers=4, launcher=launcher, **variables)
    if not session.dry and _CLEAN[tool] not in session.output():
        raise Failure(f"compute-sanitizer did not say '{_CLEAN[tool]}'")
    return outcome


def promises(session: Session) -> str:
    return session.tests(_PROMISES, workers=4, may_skip=0)


def train(session: Session) -> str:
    session.python("gpu_check.curves", "cpu" if session.dry else "cuda")
    outcome = "the model's curves follow torch's"
    from fastctc.train.command import PACKAGES  # not before fastctc has been built

    if absent := [name for name in PACKAGES["speech"] if importlib.util.find_spec(name) is None]:
        return f"{outcome}; the trainer's command did not run, for lack of {', '.join(absent)}"
    session.python("gpu_check.trainer", str(session.scratch), "2" if session.dry else "10")
    return f"{outcome}, and the trainer's command ran"


def bench(name: str, session: Session) -> str:
    options = ["--device=cuda"]
    if session.dry:
        options = ["--device=cpu", "--tiny=gpu", *["--no-plots"] * (name != "ctc")]
    session.python("benchmarks", *BENCHMARKS[name], f"--out={session.folder}", *options)
    return "on tiny shapes" if session.dry else "every target was met"


STAGES: dict[str, Callable[[Session], str]] = {
    "build": build,
    **{f"conformance-{name}": partial(conformance, name) for name in _BACKENDS},
    "sync-and-graphs": promises,
    "train": train,
    **{f"{t}-{name}": partial(sanitize, t, name) for t in _SANITIZED for name in _BACKENDS},
    **{f"bench-{name}": partial(bench, name) for name in BENCHMARKS},
}
