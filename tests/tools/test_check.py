"""`fastctc check`."""

import re
import subprocess
import sys

import pytest
import torch

import fastctc
from fastctc import _check
from fastctc._cli import main
from fastctc._core.op import TABLE


@pytest.mark.release
def test_the_command_reports_and_passes():
    output = subprocess.check_output([sys.executable, "-m", "fastctc", "check"], text=True)
    assert f"fastctc {fastctc.__version__}, Python" in output
    assert "cpu        available" in output
    assert re.search(r"cuda +(available|missing: \w+)", output)
    assert set(re.findall(r"^(\w+) .* ok$", output, re.MULTILINE)) == {*TABLE, "forced_align"}
    assert output.endswith("All results match.\n")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda loss: loss + 0.01,
        lambda loss: loss + 0.05 * (loss - loss.detach()),
        lambda loss: loss * float("nan"),
    ],
    ids=["loss", "gradient", "nan"],
)
def test_a_mismatch_fails(monkeypatch, capsys, spoil):
    real, trials = fastctc.ctc_loss, _check.trials
    monkeypatch.setattr(fastctc, "ctc_loss", lambda *a, **k: spoil(real(*a, **k)))
    monkeypatch.setattr(_check, "trials", lambda device, small: trials(device, True))
    monkeypatch.setattr(_check, "_SECONDS_PER_TRIAL", 0)
    assert main(["check"]) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 2


def test_another_alignment_fails(monkeypatch, capsys):
    real = fastctc.forced_align

    def late(x, *rest, **options):
        labels, scores = real(x, *rest, **options)
        return labels.roll(int(x.dtype is torch.bfloat16), 1), scores

    monkeypatch.setattr(fastctc, "forced_align", late)
    monkeypatch.setattr(_check, "trials", lambda device, small: [])
    assert main(["check"]) == 1
    assert re.findall(r"forced_align .* (\w+)\n", capsys.readouterr().out) == ["ok", "MISMATCH"]


def test_a_backend_that_cannot_run_fails_with_the_reason(monkeypatch, capsys):
    monkeypatch.setenv("FASTCTC_BACKEND", "cpu" if torch.cuda.is_available() else "cuda")
    assert main(["check"]) == 1
    assert re.search("FAILED: .* backend cannot run on .*: .", capsys.readouterr().out)
