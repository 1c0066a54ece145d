"""What is particular to the C++ backend: threads, instruction sets and the module itself."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastctc
from devtools.cases.ctc import Case, assert_matches, expected, make_case, run
from fastctc import _cpu
from fastctc.backends import cpu
from op_cases import example

pytestmark = pytest.mark.usefixtures("fresh_choice")


@pytest.mark.parametrize(
    "shape", [(1, 900, 20, 200), (3, 200, 300, 40), (7, 60, 9, 12), (9, 700, 70, 200)]
)
def test_any_number_of_threads_gives_the_same_bits(threads, shape):
    """With many samples to a thread, the lattice takes the rows' stats in passing."""
    case = make_case(*shape)
    results = []
    for count in (1, 2, 3, 8):  # fewer and more than there are samples
        threads(count)
        results.append(run(case, from_logits=True))
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
    assert_matches(results[0], expected(case, from_logits=True))


def test_a_sample_does_not_depend_on_its_batch():
    """Beside a long sample the short one is swept in checkpointed segments; alone it is not."""
    case = make_case(2, 1500, 12, 400)
    case.input_lengths[1], case.target_lengths[1] = 200, 70
    alone = Case(case.x[:, 1:], *(tensor[1:] for tensor in list(case)[1:]))
    options = dict(reduction="none", from_logits=True)
    loss, grad = run(case, **options)
    torch.testing.assert_close((loss[1:], grad[:, 1:]), run(alone, **options), rtol=0, atol=0)


def test_calls_from_several_python_threads():
    cases = [make_case(2, 300, 40, 60, seed=seed) for seed in range(4)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, cases))
    torch.testing.assert_close(results, [run(case) for case in cases], rtol=0, atol=0)


def test_the_longest_target():
    size = 65_535
    targets = (1 + torch.arange(size) % 3)[None]
    case = Case(torch.randn(size, 1, 4), targets, torch.tensor([size]), torch.tensor([size]))
    loss, grad = run(case, from_logits=True, reduction="sum")
    exact = case.x[:, 0].double().requires_grad_()  # there is only one path
    wanted = torch.nn.functional.cross_entropy(exact, targets[0], reduction="sum")
    assert_matches((loss, grad[:, 0]), (wanted.detach(), torch.autograd.grad(wanted, exact)[0]))


def test_the_widest_build_is_the_default_and_each_has_its_width():
    lanes = {"baseline": 4, "avx2": 8, "avx2x16": 16, "avx512": 16}
    assert all(kernels.lanes == lanes[name] for name, kernels in cpu.SUPPORTED.items())
    widest = {"AVX2": "avx2", "AVX512": "avx512"}
    assert cpu.kernels().name == widest.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def test_a_wrong_instruction_set_is_named(monkeypatch):
    case = make_case(1, 3, 3, 1)
    monkeypatch.setenv("FASTCTC_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"FASTCTC_CPU_ISA must be one of .* not 'sse9'"):
        run(case)
    monkeypatch.setenv("FASTCTC_CPU_ISA", "avx512")
    monkeypatch.delitem(cpu.SUPPORTED, "avx512", raising=False)
    with pytest.raises(RuntimeError, match="'avx512', which this processor does not support"):
        run(case)


def inspect_module(*command):
    if sys.platform != "linux" or not shutil.which(command[0]):
        pytest.skip(f"needs Linux and {command[0]}")
    return subprocess.check_output([*command, _cpu.__file__], text=True)


def test_the_module_does_not_link_torch():
    needed = [line for line in inspect_module("objdump", "-p").splitlines() if "NEEDED" in line]
    assert needed
    assert not [line for line in needed if "torch" in line or "c10" in line]


def test_wider_instructions_stay_in_their_own_builds():
    """Otherwise a processor without AVX could reach one, through a function that builds share."""
    if "avx2" not in cpu.SUPPORTED:
        pytest.skip("looks for x86 instructions")
    with_avx, function = set(), ""
    for line in inspect_module("objdump", "-d", "--no-show-raw-insn").splitlines():
        if line.endswith(">:"):
            function = line
        elif ":\tv" in line:
            with_avx.add(function)
    assert with_avx
    # Clang's OpenMP regions have no namespace in their names, but are private to their object file.
    assert not [name for name in with_avx if not re.search("avx2|avx512|omp_outlined", name)]


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *(("conv_gate", name) for name in ("norm_weight", "norm_bias", "weight", "bias")),
        *(("cross_entropy", name) for name in ("input", "weight", "token_weight", "mask")),
        ("ctc_loss", "sample_weight"),
    ],
)
def test_a_freed_tensor_is_never_taken_for_an_absent_one(op, name):
    """FSDP frees a parameter's memory, and leaves its shape."""
    case = example(f"{op}-options")
    arguments = case.inputs | case.others
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        getattr(fastctc, op)(**arguments)
