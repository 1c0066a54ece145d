"""The choice of backend."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.ctc import assert_matches, expected, make_case, run
from fastctc import backends
from subprocesses import environment

CASE = make_case(2, 6, 5, 2)
CALL = "fastctc.ctc_loss(torch.zeros(3, 2), torch.ones(1), [3], [1], from_logits=True)"


def python(code, cwd=None, **variables):
    env = environment(TRITON_INTERPRET=None, **variables)
    command = [sys.executable, "-W", "always", "-c", f"import sys, torch, fastctc\n{code}"]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def test_the_automatic_choice(calls):
    assert fastctc.available_backends("cpu")[0] == "cpu"
    assert fastctc.available_backends(torch.device("cpu"))[-1] == "reference"
    assert fastctc.available_backends("mps") == ["reference"]
    run(CASE)
    assert calls == [("cpu", "ctc_forward"), ("cpu", "row_gradient")]


def test_a_gpu_without_kernels_gets_one_warning(fresh_choice, monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    with pytest.warns(RuntimeWarning, match="slow reference .*no kernels for xpu") as caught:
        chosen = [backends.choose("auto", torch.device("xpu", 0), torch.float32) for _ in range(2)]
    assert (chosen, len(caught)) == (["reference"] * 2, 1)


def test_the_block_comes_before_the_variable(calls, monkeypatch):
    monkeypatch.setenv("FASTCTC_BACKEND", "reference")
    with fastctc.use_backend("cpu"):
        fastctc.ctc_loss(*CASE)
        with pytest.raises(KeyError), fastctc.use_backend("reference"):
            raise KeyError(fastctc.ctc_loss(*CASE))
        fastctc.ctc_loss(*CASE)
    fastctc.ctc_loss(*CASE)
    assert [backend for backend, _ in calls] == ["cpu", "reference", "cpu", "reference"]


def test_a_compiled_function_follows_use_backend(calls):
    torch._dynamo.reset()
    compiled = torch.compile(fastctc.ctc_loss, fullgraph=True, backend="aot_eager")
    compiled(*CASE)
    with fastctc.use_backend("reference"):
        compiled(*CASE)
    compiled(*CASE)
    assert [backend for backend, _ in calls] == ["cpu", "reference", "cpu"]


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_backward_stays_on_forwards_backend_even_if_a_checkpoint_does_not(calls, name):
    if name not in fastctc.available_backends("cpu"):
        pytest.skip("needs Triton's interpreter")
    x, *rest = CASE
    x = x.clone().requires_grad_()
    with fastctc.use_backend(name):
        loss = checkpoint(fastctc.ctc_loss, x, *rest, from_logits=True, use_reentrant=False)
    loss.backward()
    assert calls == [(name, "ctc_forward"), ("cpu", "ctc_forward"), (name, "row_gradient")]
    assert_matches((loss.detach(), x.grad), expected(CASE, from_logits=True))


def test_a_named_backend_runs_or_says_why(monkeypatch):
    with fastctc.use_backend("cuda"), pytest.raises(RuntimeError, match="'cuda' backend cannot"):
        run(CASE)
    with fastctc.use_backend("cpu"), pytest.raises(RuntimeError, match=r"takes torch\.float64"):
        run(CASE.with_x(CASE.x.double()))
    with pytest.raises(ValueError, match="not 'fast'"), fastctc.use_backend("fast"):
        pass
    monkeypatch.setenv("FASTCTC_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"FASTCTC_BACKEND must be one of .* not 'gpu'"):
        run(CASE)


def test_importing_and_calling_load_neither_triton_nor_cuda():
    checks = "assert 'triton' not in sys.modules and not torch.cuda.is_initialized()"
    result = python(f"{CALL}\n{checks}\nwith fastctc.use_backend('triton'): {CALL}")
    assert "cannot run on cpu: it takes GPU tensors, or CPU tensors under" in result.stderr


@pytest.mark.release
@pytest.mark.parametrize(
    ("module", "cause"), [(None, "hiding the installed package"), (b"junk", "does not load")]
)
def test_without_the_compiled_module_there_is_one_warning(tmp_path, module, cause):
    package = tmp_path / "fastctc"
    shutil.copytree(Path(fastctc.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    if module:
        (package / "_cpu.so").write_bytes(module)
    # An editable install would find the real module by its name.
    code = "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]\n"
    result = python(f"{code}print({CALL}, {CALL}, fastctc.available_backends('cpu'))", tmp_path)
    assert result.stdout.strip() == "tensor(0.2877) tensor(0.2877) ['reference']"
    assert result.stderr.count("falls back") == 1
    assert cause in result.stderr


@pytest.mark.release
def test_a_test_that_skips_need_not_have_run_its_backend(tmp_path):
    """But one that passes must have."""
    tests = "import pytest\ndef test_skips(device): pytest.skip()\ndef test_idles(device): pass"
    (tmp_path / "test_fixture.py").write_text(tests)
    options = ["-p", "conftest", "--only-backend=reference", "-q", "--tb=no"]
    paths = [Path(__file__).parents[1], Path(fastctc.__file__).parents[1]]
    env = environment(PYTHONPATH=":".join(map(str, paths)))
    command = [sys.executable, "-m", "pytest", *options]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert re.findall(r"ERROR \S+::(\w+)", done.stdout) == ["test_idles"]
    assert "1 skipped" in done.stdout
