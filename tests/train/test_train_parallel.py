"""Every strategy follows one process. Run as a script, this file is one of four ranks."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import ranks
from train_cases import (
    BART,
    EXACT,
    assert_same_curve,
    attempt,
    flags,
    make_inputs,
    read_log,
    save_language_model,
    speech_rows,
    tones,
    train,
    write_audio,
    write_lines,
)

LAYOUTS = {
    "ddp": ["--parallel", "ddp"],
    "fsdp": ["--parallel", "fsdp"],
    "hsdp": ["--parallel", "hsdp", "--shard-size", 2],
}
TASKS = ("speech", "text", "lora")
# Nine examples leave the ranks 3, 2, 2 and 2, so small microbatches leave some of them empty.
VARIANTS = {
    "ddp": [[], ["--microbatch-size", 1], ["--microbatch-size", 2, "--ops", "torch"]],
    "fsdp": [["--microbatch-size", 2], ["--ops", "torch"]],
    "hsdp": [[], ["--microbatch-size", 1]],
}


def usual(folder, task, steps=4):
    data = folder / ("speech.jsonl" if task == "speech" else "text.jsonl")
    schedule = ["--steps", steps, "--save-every", 2, "--eval", data, "--eval-every", 2]
    return [*flags(folder, task), *EXACT, "--batch-size", 9, *schedule]


def faulty(folder, task):
    """One example a step, so three ranks have none. Two of the four examples spoil their step."""
    data = folder / f"faulty-{task}.jsonl"
    return [*flags(folder, task, data), *EXACT, "--batch-size", 1, "--steps", 8]


def half(folder, task, precision):
    return [*flags(folder, task), *EXACT, "--batch-size", 5, "--steps", 3, "--precision", precision]


def partly_unused(folder):
    return [*flags(folder, "text"), *EXACT, "--model", folder / "bart", "--steps", 2]


def main():
    folder = Path(sys.argv[-1]).parent
    for name, layout in LAYOUTS.items():
        for task in TASKS:
            for number, variant in enumerate(VARIANTS[name]):
                train(folder / f"{task}-{name}-{number}", *usual(folder, task), *layout, *variant)
            train(folder / f"{task}-into-{name}", *usual(folder, task), *layout, "--resume")
        for task in ("speech", "lora"):
            train(folder / f"faulty-{task}-{name}", *faulty(folder, task), *layout)
        train(folder / f"bart-{name}", *partly_unused(folder), *layout, "--microbatch-size", 1)
        train(folder / f"bf16-{name}", *half(folder, "speech", "bf16"), *layout)
        train(folder / f"fp16-{name}", *faulty(folder, "lora"), *layout, "--precision", "fp16")
    # Each machine may have the shared folder at another path.
    os.chdir(folder / ("lm" if torch.distributed.get_rank() else ""))
    train(Path(os.path.relpath(folder / "text-ddp-1")), *usual(folder, "text"), "--resume")
    assert attempt(folder / "text-ddp-0", *usual(folder, "text")) == 2
    assert attempt(folder / "none", *usual(folder, "text"), *LAYOUTS["hsdp"][:3], 3) == 2


@pytest.mark.release
def test_four_processes(tmp_path, subtests):
    folder = make_inputs(tmp_path)
    spoilt = dict(audio=write_audio(folder / "loud.wav", tones(0.5) * 1e30), text="a")
    write_lines(folder / "faulty-speech.jsonl", [*speech_rows(folder)[:3], spoilt])
    save_language_model(folder / "bart", "bart", **BART)
    weights = (1, 0, 1e39, 2)  # float32 overflows on the third
    write_lines(folder / "faulty-lora.jsonl", [dict(text="a cat sat", weight=w) for w in weights])
    for task in TASKS:
        train(folder / task, *usual(folder, task))
        train(folder / f"{task}-start", *usual(folder, task, steps=2))
        for name in LAYOUTS:
            shutil.copytree(folder / f"{task}-start", folder / f"{task}-into-{name}")

    ranks.launch(__file__, folder, size=4)

    def assert_same_run(out, task):
        tolerance = 1e-3 if task == "speech" else 1e-4  # Adam magnifies rounding
        for log in ("metrics", "eval"):
            ours, theirs = read_log(out, log), read_log(folder / task, log)
            assert_same_curve(ours[:1], theirs[:1], 1e-5)
            assert_same_curve(ours, theirs, tolerance)
        ours, theirs = product(out, task), product(folder / task, task)
        assert ours.keys() == theirs.keys()
        for name in ours:
            # Attention ignores the keys' bias, so Adam follows rounding errors there.
            if not name.endswith(("linear_k.bias", "c_attn.bias")):
                assert (ours[name] - theirs[name]).norm() <= 1e-2 * theirs[name].norm(), name

    for name in LAYOUTS:
        for task in TASKS:
            for number, variant in enumerate(VARIANTS[name]):
                with subtests.test(task=task, layout=name, variant=variant):
                    assert_same_run(folder / f"{task}-{name}-{number}", task)
            with subtests.test("from one process", task=task, layout=name):
                assert_same_run(folder / f"{task}-into-{name}", task)
            with subtests.test("back to one process", task=task, layout=name):
                out = folder / f"{task}-{name}-0"
                shutil.rmtree(out / "checkpoints" / "step-00000004")
                train(out, *usual(folder, task), "--resume")
                assert_same_run(out, task)

    for task in ("speech", "lora"):
        wanted = train(folder / f"faulty-{task}", *faulty(folder, task))
        reasons = sorted(line["skip_reason"] for line in wanted if line["skipped"])
        assert reasons == ["no targets"] * 2 + ["not finite"] * 2
        assert all(line["grad_norm"] > 0 for line in wanted if not line["skipped"])
        for name in LAYOUTS:
            with subtests.test("skipped steps", task=task, layout=name):
                assert_same_curve(read_log(folder / f"faulty-{task}-{name}"), wanted, 1e-3)

    bf16 = train(folder / "bf16", *half(folder, "speech", "bf16"))
    fp16 = train(folder / "fp16", *faulty(folder, "lora"), "--precision", "fp16")
    bart = train(folder / "bart-alone", *partly_unused(folder))
    for name in LAYOUTS:
        with subtests.test("unused parameters", layout=name):
            assert_same_curve(read_log(folder / f"bart-{name}"), bart)
        with subtests.test("half precision", layout=name):
            assert_same_curve(read_log(folder / f"bf16-{name}"), bf16, 3e-2)
            assert_same_curve(read_log(folder / f"fp16-{name}"), fp16, 3e-2)

    for rank in range(4):
        log = (folder / f"{rank}.log").read_text()
        assert "already holds a run" in log
        assert "find_unused_parameters" not in log
        assert "--shard-size 3 does not divide the world size, 4" in log
    assert not (folder / "none").exists()


def product(out, task):
    if task == "speech":
        return torch.load(out / "model" / "model.pt")
    path = "adapter/adapter_model.safetensors" if task == "lora" else "model/model.safetensors"
    return pytest.importorskip("safetensors.torch").load_file(out / path)


if __name__ == "__main__":
    ranks.join(main)
