"""DDP and FSDP2 over NCCL, on one rank. The simulated GPU has gloo in NCCL's place."""

import copy
import importlib.util
import socket
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import fastctc
from benchmarks.training import random_batch, training_step
from fastctc.train.owsm import PRESETS, OwsmCTC
from fastctc.train.parallel.processes import start_world
from fastctc.train.parallel.strategies import parallelize
from fastctc.train.task import Model
from train_cases import (
    EXACT,
    assert_same_curve,
    flags,
    save_language_model,
    text_rows,
    train,
    write_lines,
)


class MadeModel(Model):
    """A speech model that has its weights already."""

    def __init__(self, module):
        self.module = module
        self.blocks = list(module.encoder.encoders)
        self.values = [tensor.detach().clone() for tensor in self.tensors()]

    def tensors(self):
        return [*self.module.parameters(), *self.module.buffers()]

    def weights(self):
        return zip(self.tensors(), self.values, strict=True)

    def export(self, state, folder):
        raise NotImplementedError


@pytest.fixture
def launched(gpu, monkeypatch):
    """Calling it sets the variables that torchrun gives to a lone process."""

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free.getsockname()[1])
        for name, value in (address | dict(WORLD_SIZE=1, RANK=0, NCCL_SOCKET_IFNAME="lo")).items():
            monkeypatch.setenv(name, str(value))

    monkeypatch.setenv("LOCAL_RANK", str(gpu.index))
    with torch.cuda.device(gpu):
        yield launch
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_wrapped_speech_model_follows_the_bare_one(gpu, launched, calls, strategy):
    def curve(model):
        step = training_step(model, batch, torch.float32, lr=5e-4)
        return [float(step()) for _ in range(3)]

    model = OwsmCTC(replace(PRESETS["tiny"], classes=40, dropout=0.0))
    batch = random_batch(2, 1, 4, 40)
    wanted = curve(copy.deepcopy(model).to(gpu))
    assert wanted[-1] < wanted[0]
    launched()
    with start_world(strategy, None) as world:
        assert curve(parallelize(MadeModel(model), world)) == pytest.approx(wanted, rel=1e-3)
        assert fastctc.global_normalizer(torch.tensor(2.5, device=gpu)).item() == 2.5
    assert {backend for backend, _ in calls} == {"triton"}


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("accelerate", "transformers"))),
    reason="needs transformers and accelerate",
)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "hsdp"])
def test_the_text_trainer_runs_its_model_only_on_the_gpu(
    gpu, launched, tmp_path, monkeypatch, strategy
):
    """Some models' kernels take nothing else, and neither does a backend that is named."""

    def note(module, inputs):
        assert not getattr(module, "use_kernels", False)  # which would be downloaded
        if isinstance(module, torch.nn.Embedding):
            devices.add(inputs[0].device)

    save_language_model(tmp_path / "lm")
    write_lines(tmp_path / "text.jsonl", text_rows())
    run, devices = [*flags(tmp_path, "text"), *EXACT, "--batch-size", 4], set()
    wanted = train(tmp_path / "torch", *run, "--steps", 3, "--ops", "torch")
    monkeypatch.setenv("FASTCTC_BACKEND", "triton")
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        for steps in (2, 3):
            launched()
            ours = train(
                tmp_path / "ours", *run, "--steps", steps, "--parallel", strategy, "--resume"
            )
    assert devices == {gpu}
    assert_same_curve(ours, wanted)
