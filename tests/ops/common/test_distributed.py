"""Two real gloo processes on loopback. Run as a script, this file is one of them."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastctc
import ranks
from devtools.cases.tokens import assert_all_close, make_tokens, torch_ce

TARGET, OPTIONS = make_tokens((24,), 7, "weight", "token_weight", "mask")
OPTIONS["token_weight"] /= 100  # the total is far below 1
X = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
# Each rank's microbatches, as runs of the tokens, and the tokens that are ignored.
SPLITS = {
    "unequal": ([[(0, 3), (3, 17)], [(17, 22), (22, 24)]], []),
    "a microbatch without tokens": ([[(0, 0), (0, 9)], [(9, 24), (24, 24)]], []),
    "an ignored microbatch": ([[(0, 6), (6, 12)], [(12, 18), (18, 24)]], range(6)),
    "an ignored rank": ([[(0, 6), (6, 12)], [(12, 18), (18, 24)]], range(12, 24)),
    "an empty rank": ([[(0, 24)], [(24, 24)]], []),
    "no token at all": ([[(0, 12)], [(12, 24)]], range(24)),
}


class Model(nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.form = nn.Linear(5, 4), form
        self.head = fastctc.LinearCrossEntropyLoss(4, 7, bias=True, weight=OPTIONS["weight"])

    def forward(self, x, target, **options):
        hidden = self.body(x).tanh()
        if self.form == "fused":
            return self.head(hidden, target, **options)
        op = fastctc.cross_entropy if self.form == "logits" else torch_ce
        return op(self.head.linear(hidden), target, weight=self.head.weight, **options)


def sharded(model, part):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.get_submodule(part), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_split(model, split, ignored):
    target = TARGET.index_fill(0, torch.tensor(list(ignored), dtype=torch.long), -100)
    runs = [slice(*run) for run in split[dist.get_rank()]]
    weights = [{name: OPTIONS[name][run] for name in ("token_weight", "mask")} for run in runs]
    totals = [
        fastctc.total_weight(target[run], weight=OPTIONS["weight"], **by_token)
        for run, by_token in zip(runs, weights, strict=True)
    ]
    normalizer = fastctc.global_normalizer(sum(totals))
    model.zero_grad()
    for run, by_token in zip(runs, weights, strict=True):
        model(X[run], target[run], normalizer=normalizer, **by_token).backward()

    whole = Model("torch").double()
    loss = whole(X.double(), target, token_weight=OPTIONS["token_weight"], mask=OPTIONS["mask"])
    wanted = torch.autograd.grad(loss, list(whole.parameters()))
    if len(ignored) == len(target):  # where torch gives NaN
        wanted = [torch.zeros_like(grad) for grad in wanted]
    grads = [p.grad for p in model.parameters()]
    assert_all_close([g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads], wanted)


def check_normalizer():
    from torch.distributed.device_mesh import init_device_mesh

    rank, total = dist.get_rank(), torch.tensor(0.5)
    assert fastctc.global_normalizer(total if rank else 0) == 0.25  # as from `sum([])`
    assert total == 0.5
    assert fastctc.global_normalizer(total.double()).dtype == torch.float64
    assert fastctc.global_normalizer(total + rank, init_device_mesh("cpu", (2, 1))) == 1
    alone = [dist.new_group([r]) for r in range(2)]
    assert fastctc.global_normalizer(total + rank, alone[rank]) == total + rank


def check_dtensors():
    from torch.distributed.tensor import Partial

    weight, rank = sharded(Model("fused"), "head").head.linear.weight, dist.get_rank()
    x, target = X[:, :4].chunk(2)[rank], TARGET.clamp(min=0).chunk(2)[rank]
    with pytest.raises(TypeError, match=r"linear_weight is a DTensor, .*grad_placements"):
        fastctc.linear_cross_entropy(x, weight, target)
    with pytest.raises(TypeError, match="x is a DTensor"):
        fastctc.depthwise_conv1d(weight[None], torch.ones(4, 1, 3))
    with pytest.raises(TypeError, match="linear_weight is a DTensor"):
        fastctc.linear_ctc_loss(x[None], weight, target[:1], [12], [1])

    # What the error advises.
    gathered = weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)
    fastctc.linear_cross_entropy(x, gathered, target).backward()
    exact = gathered.detach().double().requires_grad_()
    torch_ce(X[:, :4].double() @ exact.t(), TARGET.clamp(min=0)).backward()
    assert_all_close([weight.grad.full_tensor()], [exact.grad])


def main():
    models = {
        "ddp": nn.parallel.DistributedDataParallel(Model("fused")),
        "ddp on logits": nn.parallel.DistributedDataParallel(Model("logits")),
        "fsdp": sharded(Model("fused"), "head"),
        "fsdp on the layer": sharded(Model("fused"), "head.linear"),
    }
    for name, model in models.items():
        for case, (split, ignored) in SPLITS.items():
            print(name, case, flush=True)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="fastctc")
                check_split(model, split, ignored)
    check_normalizer()
    check_dtensors()


def test_any_split_gives_the_gradient_of_the_whole_batch(tmp_path):
    ranks.launch(__file__, tmp_path)


if __name__ == "__main__":
    ranks.join(main)
