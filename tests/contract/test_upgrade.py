"""torch.compile's cache on disk outlives the fastctc that filled it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastctc
from subprocesses import environment

STEP = """
import sys, torch, fastctc
from torch._dynamo.utils import counters

assert fastctc.__file__.startswith(sys.argv[1])
torch.manual_seed(0)
x, labels = torch.randn(9, 2, 5, requires_grad=True), torch.randint(1, 5, (2, 3))
lengths = torch.tensor([9, 7]), torch.tensor([3, 2])
compiled = torch.compile(lambda x: fastctc.ctc_loss(x, labels, *lengths, from_logits=True))
exact = torch.nn.functional.ctc_loss(x.double().log_softmax(-1), labels, *lengths)
torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (compiled(x), exact)))
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def cache_hits(folder):
    """Of a compiled step in a new process, with the folder's fastctc."""
    env = environment(PYTHONPATH=str(folder), TORCHINDUCTOR_CACHE_DIR=str(folder / "cache"))
    command = [sys.executable, "-c", STEP, folder]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@pytest.mark.release
def test_a_compiled_step_is_reused_until_fastctc_changes(tmp_path):
    shutil.copytree(Path(fastctc.__file__).parent, tmp_path / "fastctc")
    assert cache_hits(tmp_path) == 0
    assert cache_hits(tmp_path) == 1

    # The next version saves its tensors in another order.
    source = tmp_path / "fastctc/_ops/ctc/ctc_loss.py"
    text, saved = source.read_text(), "log_probs, stats, frames, scale, columns"
    assert text.count(saved) == 2  # in forward and in backward
    source.write_text(text.replace(saved, "log_probs, stats, columns, scale, frames"))
    assert cache_hits(tmp_path) == 0
