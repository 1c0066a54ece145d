"""The trainer's command on real speech, beside the same run on torch's ops."""

import pytest
import torch

from devtools.cases.ctc import is_interpreted
from gpu_cases import on_both_backends
from train_cases import assert_same_curve, require_packages, shortest_clips, train


@pytest.mark.release
@on_both_backends
def test_training_steps(device, data_folder, tmp_path, monkeypatch, calls):
    require_packages()
    monkeypatch.setenv("LOCAL_RANK", str(device.index))
    torch.use_deterministic_algorithms(False)  # torch's own CTC gradient is not, on a GPU
    run = ["speech", "--manifest", shortest_clips(data_folder, tmp_path / "clips.jsonl", 2)]
    run += ["--dropout", 0, "--no-augment", "--batch-size", 2, "--warmup", 0, "--lr", 1e-3]
    run += ["--steps", 3 if is_interpreted() else 5]
    with torch.cuda.device(device):
        wanted = train(tmp_path / "torch", *run, "--ops", "torch")
        assert not calls
        ours = train(tmp_path / "ours", *run)
    print(
        *(
            (a["loss"], b["loss"], a["grad_norm"], b["grad_norm"])
            for a, b in zip(ours, wanted, strict=True)
        )
    )
    assert ours[-1]["loss"] < ours[0]["loss"]
    assert_same_curve(ours, wanted, 2e-3)
    assert {name for _, name in calls} >= {"ctc_forward", "ctc_chunk", "conv_backward"}
