"""Runs the GPU's tests and commands on the simulated GPU, each group in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from devtools import simulated_gpu
from gpu_check.stages import CONFORMANCE
from subprocesses import environment

ROOT = Path(__file__).parents[2]
REASON = "the tests run on a GPU" if torch.cuda.is_available() else simulated_gpu.why_unavailable()
pytestmark = pytest.mark.skipif(REASON is not None, reason=str(REASON))
release = pytest.mark.release


def simulate(*arguments, triton="specialise", current=0, **variables):
    env = environment(**variables)
    command = [sys.executable, simulated_gpu.HERE, f"--triton={triton}", f"--current={current}"]
    done = subprocess.run(
        [*command, "-m", *arguments], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    assert "simulated GPU" in done.stdout
    return done.stdout


def passed(*arguments, may_skip=0, **settings):
    """How many tests did."""
    output = simulate("pytest", "--tb=short", "-p", "no:cacheprovider", *arguments, **settings)
    print(output)
    counts = {kind: int(n) for n, kind in re.findall(r"(\d+) (\w+)", output.splitlines()[-1])}
    assert counts.get("skipped", 0) <= may_skip, output[-3000:]
    return counts["passed"]


def checked_variants(cache, *arguments):
    """How many pass their check on first use, while one test runs on the interpreted kernels."""
    settings = dict(triton="interpret", FASTCTC_CACHE_DIR=str(cache))
    assert passed(*arguments, "--tier=all", "-s", "--verify", **settings) == 1
    return len(list(cache.glob("checked/*")))


# The current device stays cuda:0, so on cuda:1 whatever forgets to name its device fails.
@pytest.mark.parametrize("index", [1, pytest.param(0, marks=release)])
def test_the_gpus_own_tests(index):
    folders = sorted(ROOT.glob("tests/*/gpu"))
    # Those that may skip need transformers or ESPnet.
    assert passed(*folders, f"--gpu={index}", may_skip=8) > 200


# gpu_check's dry run has both backends on cuda:1.
@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda-gpu", marks=release)])
def test_the_conformance_suite(backend):
    options = [f"--only-backend={backend}", "--gpu=0"]
    assert passed(*CONFORMANCE, *options, may_skip=1) > 250  # that one needs ESPnet


@release
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_fastctc_check(backend):
    output = simulate("fastctc", "check", triton="compile", current=1, FASTCTC_BACKEND=backend)
    assert f"on the {backend} backend" in output
    assert output.endswith("All results match.\n")


@release
def test_a_sample_through_tritons_compiler_and_launcher():
    files = ["contract/gpu/test_graphs", "contract/gpu/test_warm_up"]
    files += ["ops/ctc/test_ctc_conformance", "ops/tokens/test_ce_conformance"]
    chosen = "captured_graph or synchronisation or (few and mean) or 2-40-16 or empty or no_tokens"
    options = ["--only-backend=triton", "-k", chosen]
    assert passed(*(f"tests/{name}.py" for name in files), *options, triton="compile") > 15


@release
@pytest.mark.parametrize("name", ["check_cases", "first_use", "trials"])
def test_the_slow_tests_of_the_checks(name):
    assert passed(f"tests/backends/gpu/test_{name}.py", "--tier=release") > 0


@release
def test_the_direct_launch_on_the_stub_driver():
    assert passed("tests/backends/gpu/test_direct_launch.py", "--tier=release") >= 7


@release
def test_wav2vec2s_logits_with_tritons_own_values(request, data_folder, tmp_path):
    clips = "all" if request.config.option.long else "shortest"
    test = f"tests/ops/ctc/test_real_speech.py::test_loss_and_gradient[triton-True-{clips}]"
    assert checked_variants(tmp_path, test, "--long") == 6


@release
def test_the_speech_trainer_with_tritons_own_values(data_folder, tmp_path):
    test = "tests/train/gpu/test_speech.py::test_training_steps[triton]"
    assert checked_variants(tmp_path, test) > 15


@release
def test_the_trials_with_tritons_own_values():
    """Those whose rows and targets the interpreter gets through in seconds."""
    slow = "cuda or alignment or 2500 or 600 or 400 or 300001 or 70000 or 20000 or 280 or 376"
    slow += " or 255 or 4096 or 3072 or 1024 or 768 or 128256"
    test = "tests/backends/gpu/test_trials.py"
    assert passed(test, "--tier=all", "-k", f"not ({slow})", triton="interpret") > 15
