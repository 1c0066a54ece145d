"""`fastctc check`."""

import itertools
import re
import subprocess
import sys

import pytest
import torch

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from fastctc._check import report
from fastctc._check.cases import cases
from fastctc._cli import main


@pytest.mark.release
def test_the_command_reports_and_passes():
    output = subprocess.check_output([sys.executable, "-m", "fastctc", "check"], text=True)
    assert f"fastctc {fastctc.__version__}, Python" in output
    assert "cpu        available" in output
    assert re.search(r"cuda +(available|missing: \w+)", output)
    assert set(re.findall(r"^(\w+) .* ok$", output, re.MULTILINE)) == {
        *AUTOGRAD_OPS,
        "causal_conv1d_fn",
        "forced_align",
    }
    assert output.endswith("All results match.\n")


@pytest.fixture
def tiny_rows(monkeypatch, capsys):
    """Runs the command on tiny shapes. It gives the status, and the rows that are not ok."""
    monkeypatch.setattr(report, "cases", lambda device, tiny: cases(device, tiny=True))
    monkeypatch.setattr(report, "_SECONDS_PER_CASE", 0)

    def run():
        status = main(["check"])
        lines = capsys.readouterr().out.splitlines()
        rows = [line.split() for line in lines if re.match(r"\w+ [BN]=", line)]
        assert {row[0] for row in rows} == {*AUTOGRAD_OPS, "causal_conv1d_fn", "forced_align"}
        return status, {(row[0], row[-1]) for row in rows if row[-1] != "ok"}

    return run


DRIFT = itertools.cycle(range(5))


def fail(loss):
    raise KeyError("broken")


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda loss: loss + 0.01, "MISMATCH"),
        (lambda loss: loss + 0.05 * (loss - loss.detach()), "MISMATCH"),
        (lambda loss: loss * float("nan"), "MISMATCH"),
        (lambda loss: loss * (1 + 3e-7 * next(DRIFT)), "VARIES"),
        (fail, "'broken'"),
    ],
    ids=["loss", "gradient", "nan", "unrepeatable", "error"],
)
def test_a_fault_fails_its_own_rows(monkeypatch, tiny_rows, spoil, verdict):
    real = fastctc.ctc_loss
    monkeypatch.setattr(fastctc, "ctc_loss", lambda *a, **k: spoil(real(*a, **k)))
    assert tiny_rows() == (1, {("ctc_loss", verdict)})


def test_results_in_the_wrong_place_fail(monkeypatch, tiny_rows):
    real = fastctc.glu_conv1d

    def shifted(**arguments):
        out = real(**arguments)
        return out + (out.roll(1, 2) - out).detach()

    monkeypatch.setattr(fastctc, "glu_conv1d", shifted)
    assert tiny_rows() == (1, {("glu_conv1d", "MISMATCH")})


def test_dropout_that_is_left_out_fails(monkeypatch, tiny_rows):
    real = fastctc.conv_gate

    def undropped(x, dropout_p=0.0, **arguments):
        return real(x, dropout_p=dropout_p * (x.dtype is torch.float64), **arguments)

    monkeypatch.setattr(fastctc, "conv_gate", undropped)
    assert tiny_rows() == (1, {("conv_gate", "MISMATCH")})


def test_another_alignment_fails(monkeypatch, tiny_rows):
    real = fastctc.forced_align

    def late(log_probs, **options):
        labels, scores = real(log_probs, **options)
        return labels.roll(int(log_probs.dtype is torch.bfloat16), 1), scores

    monkeypatch.setattr(fastctc, "forced_align", late)
    assert tiny_rows() == (1, {("forced_align", "MISMATCH")})


def test_a_backend_that_cannot_run_fails_with_the_reason(monkeypatch, capsys):
    monkeypatch.setenv("FASTCTC_BACKEND", "cpu" if torch.cuda.is_available() else "cuda")
    assert main(["check"]) == 1
    assert re.search("FAILED: .* backend cannot run on .*: .", capsys.readouterr().out)
