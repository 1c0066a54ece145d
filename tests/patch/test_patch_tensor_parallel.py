"""`patch` under tensor parallelism. Run as a script, this file is one of some ranks."""

import contextlib
import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import fastctc
import ranks
from devtools.cases.models import language_model, text_batch
from devtools.cases.tokens import assert_all_close
from fastctc._patch.logits.projection import Projection

CLASSES = 97
TOKENS = torch.arange(24).view(4, 6)
LABELS = (TOKENS * 7 % CLASSES).masked_fill(TOKENS % 5 == 0, -100)
GATHERED = dict(output_layouts=Replicate())
SHARDED = dict(use_local_output=False)
formed = []


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.release)])
def test_torchs_plans(tmp_path, size):
    ranks.launch(__file__, tmp_path, size, CHECKS="check_torchs_plans")


@pytest.mark.release
def test_with_fsdp_on_a_second_dimension(tmp_path):
    ranks.launch(__file__, tmp_path, 4, CHECKS="check_with_fsdp")


def test_a_llama_under_tp_plan(tmp_path):
    version = pytest.importorskip("transformers").__version__
    classes = 98 if version.startswith("5.17.") else 97  # that release needs even shards
    language_model("llama", vocab_size=classes).save_pretrained(tmp_path / "llama")
    ranks.launch(__file__, tmp_path, CHECKS="check_a_llama", LLAMA=str(tmp_path / "llama"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(24, 8)
        self.lm_head = nn.Linear(8, CLASSES)

    def forward(self, tokens):
        return self.lm_head(self.embedding(tokens))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def usual(logits):
    return F.cross_entropy(logits.flatten(0, 1).float(), LABELS.flatten())


def capped(logits):
    logits = (3 * torch.tanh(logits / 3))[:, :-1].reshape(-1, CLASSES)
    return F.cross_entropy(logits, LABELS[:, 1:].flatten(), reduction="sum")


def with_a_penalty(logits):
    return usual(logits) + whole(logits.square().mean())


def changed_in_place(logits):
    return usual(logits.mul_(0.5))


def train(model, loss_of, tokens=TOKENS):
    """Each step's loss, the last gradients, and the type of the loss."""
    optimiser = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    losses = []
    for _ in range(5):  # more than a head takes to stop fusing
        optimiser.zero_grad()
        loss = loss_of(model(tokens))
        loss.backward()
        optimiser.step()
        losses.append(whole(loss.detach()))
    return [torch.stack(losses), *(whole(each.grad) for each in model.parameters())], type(loss)


def parallel(mesh, style):
    return parallelize_module(Model(), mesh, dict(lm_head=ColwiseParallel(**style)))


def check_torchs_plans():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    by_position = TOKENS.chunk(mesh.size(), 1)[mesh.get_rank()]
    for style, loss_of, fused, forms in [
        (GATHERED, usual, True, False),
        (GATHERED, capped, True, False),
        (GATHERED | dict(input_layouts=Shard(1)), usual, True, False),
        (GATHERED, with_a_penalty, True, True),
        (GATHERED, lambda logits: logits[..., :50].logsumexp(-1).mean(), False, True),
        (SHARDED, usual, True, False),
        (SHARDED, capped, True, False),
        (SHARDED | dict(input_layouts=Shard(1)), usual, True, False),
        (SHARDED, changed_in_place, False, False),
        (SHARDED, lambda logits: logits.to_local().square().sum() / 100, False, False),
    ]:
        print(style, loss_of, flush=True)
        tokens = by_position if "input_layouts" in style else TOKENS
        model = parallel(mesh, style)
        report = fastctc.patch(model)
        formed.clear()
        with loss_parallel() if "use_local_output" in style else contextlib.nullcontext():
            wanted, wanted_type = train(parallel(mesh, style), loss_of, tokens)
            found, found_type = train(model, loss_of, tokens)
        assert_all_close(found, [tensor.double() for tensor in wanted], 1e-5)
        assert found_type is wanted_type
        assert (report.calls["lm_head"].ran, bool(formed)) == (5 * fused, forms)

    check_late_uses(mesh)
    model = parallel(mesh, {})
    report = fastctc.patch(model)
    assert model(TOKENS).shape[-1] < CLASSES
    assert "only its own rank's logits" in report.calls["lm_head"].declined
    model.lm_head.register_forward_hook(lambda *_: None)
    assert "hooks beside those" in fastctc.patch(model).left["lm_head"]


def check_late_uses(mesh):
    """The logits stay right after the update, and their gradient can be had after the loss."""
    stock = Model()
    logits = stock(TOKENS)
    (gradient,) = torch.autograd.grad(usual(logits), logits)
    for style in (GATHERED, SHARDED):
        model = parallel(mesh, style)
        fastctc.patch(model)
        found = model(TOKENS)
        loss = usual(found)
        found.retain_grad()
        loss.backward()
        torch.testing.assert_close(whole(found.grad), gradient)

        found = model(TOKENS)
        usual(found).backward()
        torch.optim.SGD(model.parameters(), 0.5, foreach=False).step()
        torch.testing.assert_close(whole(found.detach()), logits)


def check_with_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "classes"))
    tokens = TOKENS.roll(mesh["data"].get_local_rank(), 0)
    for style in (GATHERED, SHARDED):
        stock, model = (
            fully_shard(parallel(mesh["classes"], style), mesh=mesh["data"]) for _ in range(2)
        )
        report = fastctc.patch(model)
        with loss_parallel() if style is SHARDED else contextlib.nullcontext():
            wanted, found = (train(each, usual, tokens)[0] for each in (stock, model))
        assert_all_close(found, [tensor.double() for tensor in wanted], 1e-5)
        assert (report.calls["lm_head"].ran, formed) == (5, [])


def check_a_llama():
    import transformers.distributed

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    load = transformers.AutoModelForCausalLM.from_pretrained
    plan = transformers.distributed.DistributedConfig(tp_size=2, tp_plan="auto")
    stock, model = (load(os.environ["LLAMA"], distributed_config=plan).train() for _ in range(2))
    report = fastctc.patch(model)
    assert model.lm_head.weight.placements == (Shard(0),)

    batch = text_batch()
    wanted, found = (
        train(_WithBatch(each, batch), lambda outputs: outputs.loss)[0] for each in (stock, model)
    )
    assert_all_close(found, [tensor.double() for tensor in wanted], 1e-4)
    assert (report.calls["lm_head"].ran, report.left, formed) == (5, {}, [])

    weights = torch.arange(batch["labels"].numel()).view_as(batch["labels"]) % 3.0
    weighted = model(**batch, token_weight=weights).loss
    logits = stock(**batch).logits[:, :-1]
    labels = dict(target=batch["labels"][:, 1:], token_weight=weights[:, 1:], dim=-1)
    torch.testing.assert_close(weighted, fastctc.cross_entropy(logits, **labels), rtol=1e-4, atol=0)


class _WithBatch(nn.Module):
    def __init__(self, model, batch):
        super().__init__()
        self.model, self.batch = model, batch

    def forward(self, tokens):
        return self.model(**copy.deepcopy(self.batch))


def main():
    compute = Projection.compute
    Projection.compute = lambda self, **options: formed.append(self) or compute(self, **options)
    globals()[os.environ["CHECKS"]]()


if __name__ == "__main__":
    ranks.join(main)
