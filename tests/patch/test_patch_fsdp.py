"""Patched models under FSDP2 and DDP. Run as a script, this file is one of two ranks."""

import functools
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fastctc
import ranks
from devtools.cases.models import (
    assert_same_step,
    language_model,
    other_model,
    owsm_batch,
    owsm_model,
    small_wav2vec2,
    step,
    text_batch,
    with_lora,
)
from devtools.cases.transducer_models import transducer, transducer_batch
from fastctc._patch.logits.projection import Projection
from fastctc.backends import cpu


def shard(model, names, together=(), **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    if together:
        fully_shard([model.get_submodule(name) for name in together], mesh=mesh)
    for name, module in reversed(list(model.named_modules())):
        if name == "" or name.endswith(names):
            fully_shard(module, mesh=mesh, **options)
    return model


def check(title, build, batch, groups, function):
    """Patched before and after sharding, for two steps, and unpatched again."""
    wanted, real, seen = step(shard(build(), groups), batch), getattr(cpu.backend, function), []
    setattr(cpu.backend, function, lambda *args: seen.append(function) or real(*args))
    for patch_first in (True, False):
        print(title, groups, patch_first, flush=True)
        model = build()
        if patch_first:
            fastctc.patch(model)
        shard(model, groups)
        fastctc.patch(model)
        for _ in range(2):
            assert_same_step(step(model, batch), wanted, 1e-4)
        assert seen
        seen.clear()
        fastctc.unpatch(model)
        assert_same_step(step(model, batch), wanted, 1e-4)
        assert not seen
    setattr(cpu.backend, function, real)


def check_late_logits(batch, *layout, **options):
    """One rank alone reads them, which must need no other: at once, or after the step."""
    print("late logits", layout, options, flush=True)
    found = []
    for patched in (False, True):
        model, seen = language_model("granite"), []
        report = fastctc.patch(model) if patched else None
        optimizer = torch.optim.SGD(shard(model, *layout, **options).parameters(), 0.1)
        for when in ("at once", "after the step", "in the loss", "hooked", "at once"):
            outputs = model(**batch)
            loss = outputs.loss
            if when == "in the loss":
                loss = loss + outputs.logits.square().mean()
            if when == "hooked":
                outputs.logits.register_hook(lambda grad: 2 * grad)
            if when == "at once" and dist.get_rank():
                seen.append(outputs.logits.sin())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if when == "after the step" and dist.get_rank():
                seen.append(outputs.logits.sin())
        found.append([seen, [p.full_tensor() for p in model.parameters()]])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert report.calls["lm_head"].ran == 5  # a sharded head never stops fusing


def own_loss(model, input_ids, labels):
    return [torch.nn.functional.cross_entropy(model(input_ids).logits.mT, labels)]


def check_transducer():
    rank = dist.get_rank()
    batch = transducer_batch((9 + rank, 6), (4, 2 + rank))
    never_formed = mock.patch.object(Projection, "compute", side_effect=AssertionError)
    check("tdt", transducer, batch, ("encoder.layers.0",), "joiner_gradient")
    check("tdt", transducer, batch, ("encoder.layers.0", "joint"), "joiner_gradient")
    check("tdt", transducer, batch, ("joint.head",), "cell_gradient")

    for groups in (("encoder.layers.0",), ("joint",)):
        stock, model = shard(transducer(), groups), shard(transducer(), groups)
        fastctc.patch(model)
        wanted, outputs = stock(**batch), model(**batch)
        with never_formed:
            outputs.loss.backward()
        if rank:  # which must need no other rank
            torch.testing.assert_close(outputs.logits, wanted.logits, rtol=1e-4, atol=1e-4)

    for options in ({}, dict(find_unused_parameters=True), dict(static_graph=True)):
        stock, model = transducer(), transducer()
        fastctc.patch(model)
        wrapped = [torch.nn.parallel.DistributedDataParallel(m, **options) for m in (model, stock)]
        with never_formed:
            for _ in range(3):
                assert_same_step(*(step(m, batch) for m in wrapped), 1e-4)


def main():
    rank = dist.get_rank()
    check_transducer()
    batch = text_batch(2, 9 + 4 * rank, seed=rank)
    for groups in (("layers.0",), ("layers.0", "lm_head")):
        check("mixtral", lambda: language_model("mixtral"), batch, groups, "rescale")
        untied = lambda: language_model("gemma2", tie_word_embeddings=False)  # noqa: E731
        check("gemma2", untied, batch, groups, "rescale")
        for head, function in ((None, "rescale"), ("save", "rescale"), ("lora", "rescale")):
            check(head, lambda h=head: with_lora(language_model(), h), batch, groups, function)
        speech = small_wav2vec2()[1]
        check("wav2vec2", lambda: small_wav2vec2()[0], speech, groups, "ctc_forward")
    check("tied", lambda: language_model("qwen3"), batch, ("layers.0",), "rescale")

    check("bert", lambda: other_model("bert")[0], batch, ("layer.0",), "rescale")
    check_late_logits(batch, ("layers.0",), ("model.norm", "lm_head"))
    check_late_logits(batch, ("layers.0", "lm_head"))
    check_late_logits(batch, ("layers.0",))
    check_late_logits(batch, ("layers.0",), reshard_after_forward=True)

    for options in ({}, dict(find_unused_parameters=True), dict(static_graph=True)):
        stock, model = language_model("qwen3"), language_model("qwen3")
        fastctc.patch(model)
        wrapped = [torch.nn.parallel.DistributedDataParallel(m, **options) for m in (model, stock)]
        with mock.patch.object(Projection, "compute", side_effect=AssertionError):
            for _ in range(3):
                assert_same_step(*(step(m, batch) for m in wrapped))
                assert_same_step(*(step(m, batch, functools.partial(own_loss, m)) for m in wrapped))

    if importlib.util.find_spec("espnet2"):
        layers = tuple(f"encoder.encoders.{i}" for i in range(3))
        speech = owsm_batch((150, 110 + 20 * rank))
        for groups in (layers, (*layers, "encoder"), (*layers, "ctc_lo", "conditioning_layer")):
            check("owsm", owsm_model, speech, groups, "ctc_forward")


@pytest.mark.release
def test_the_head_in_the_root_group_or_its_own(tmp_path):
    pytest.importorskip("peft")
    ranks.launch(__file__, tmp_path)


if __name__ == "__main__":
    ranks.join(main)
