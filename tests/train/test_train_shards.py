"""Under FSDP a model starts on the meta device, and gets the weights of one that is made whole.

Run as a script, this file is one of the ranks.
"""

import shutil
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import ranks
from fastctc import patch
from fastctc.train.errors import UserError
from fastctc.train.parallel.processes import start_world
from fastctc.train.parallel.strategies import parallelize, whole
from fastctc.train.run.settings import model_digest
from reader_cases import task_from
from train_cases import BART, flags, make_inputs, save_language_model

SMALL = dict(intermediate_size=8, num_key_value_heads=1)
# Buffers, experts that are merged on loading, a swapped convolution, and unused layers.
MODELS = dict(llama=SMALL, mixtral=SMALL, lfm2=SMALL | dict(full_attn_idxs=[1]), bart=BART)
MODELS |= dict(pegasus=BART)  # its positions are frozen until it is loaded


def tensors(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return {name: whole(tensor.detach()) for name, tensor in named}


def compare(world, *arguments):
    def note(model):
        reports.append(str(report := patch(model)))
        return report

    reports = []
    with mock.patch("fastctc.patch", side_effect=note):
        wanted = task_from(*arguments, "--seed", 5).model.module
        model = task_from(*arguments, "--seed", 5, shards=world.shards).model
    module = model.module
    assert len(set(reports)) == (arguments[0] == "text")
    assert all(p.is_meta for p in module.parameters())
    assert [type(m) for m in module.modules()] == [type(m) for m in wanted.modules()]
    parallelize(model, world)
    torch.testing.assert_close(tensors(module), tensors(wanted), rtol=0, atol=0)
    assert len(list(module.parameters())) == len(list(wanted.parameters()))
    assert model_digest(module) == model_digest(wanted)


def main():
    folder = Path(sys.argv[-1]).parent
    with start_world("fsdp", None) as world:
        compare(world, *flags(folder, "speech"))
        compare(world, *flags(folder, "speech"), "--init", folder / "half.pt")
        compare(world, *flags(folder, "lora"))
        for name in (*MODELS, "bf16", "lacking", "pickled"):
            compare(world, *flags(folder, "text"), "--model", folder / name)
        with pytest.raises(UserError, match="ties it to"):
            compare(world, *flags(folder, "text"), "--model", folder / "untied")


def test_a_part_is_freed_before_the_next_is_loaded(inputs, monkeypatch):
    source = task_from(*flags(inputs, "text"), shards=2).model.pretrained
    real, parts = source._load, []

    def load(**where):
        assert all(part() is None for part in parts)
        model = real(**where)
        assert 0 < sum(not p.is_meta for p in model.parameters()) < len(source.tensors) / 2
        parts.append(weakref.ref(model))
        return model

    monkeypatch.setattr(source, "_load", load)
    assert len(list(source.weights())) == len(source.tensors)
    assert len(parts) == 4


@pytest.mark.parametrize("shards", [1, 3])
def test_weights_that_the_file_holds_as_one_tensor(inputs, tmp_path, shards):
    if "hrm_text" not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip("this transformers has no model that is stored so")
    folder = save_language_model(tmp_path, "hrm_text", **SMALL | dict(num_key_value_heads=2))
    run = [*flags(inputs, "text"), "--model", folder]
    model = task_from(*run, shards=shards).model
    values = dict(model.weights())
    found = {name: values[p] for name, p in model.module.named_parameters()}
    wanted = dict(task_from(*run).model.module.named_parameters())
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.release
def test_the_weights_are_those_of_one_process(tmp_path):
    folder = make_inputs(tmp_path)
    from safetensors.torch import load_file, save_file

    model = task_from(*flags(folder, "speech")).model.module
    torch.save(model.half().state_dict(), folder / "half.pt")
    for kind, changes in MODELS.items():
        save_language_model(folder / kind, kind, **changes)
    state = load_file(folder / "lm/model.safetensors")
    embedding = state["transformer.wte.weight"]
    for name, changed in dict(
        bf16={key: t.bfloat16() if t.dim() > 1 else t for key, t in state.items()},
        lacking={key: t for key, t in state.items() if "c_fc" not in key},
        untied=state | {"lm_head.weight": embedding + 1},
    ).items():
        save_file(changed, shutil.copytree(folder / "lm", folder / name) / "model.safetensors")
    shutil.copytree(folder / "lm", folder / "pickled", ignore=lambda *_: ["model.safetensors"])
    torch.save(state | {"lm_head.weight": embedding}, folder / "pickled/pytorch_model.bin")
    ranks.launch(__file__, folder)


if __name__ == "__main__":
    ranks.join(main)
