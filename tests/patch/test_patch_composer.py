"""The real Composer, which needs transformers 4.57."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import fastctc
from devtools.cases.models import language_model, text_batch

composer = pytest.importorskip("composer")
pytestmark = pytest.mark.release


def rows():
    """Two batches of three microbatches. One of those has no token that counts."""
    batch = text_batch(12, 9)
    batch["labels"][2:4] = -100
    batch["labels"][7, 3:] = -100
    batch["token_weight"] = torch.randn(12, 9, generator=torch.Generator().manual_seed(0))
    return batch


def weights(batch):
    """Each label's, after the shift."""
    return (batch.get("token_weight", 1.0) * (batch["labels"] != -100))[:, 1:]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("order", ["before", "after", "the inner model, after"])
def test_the_update_is_that_of_the_whole_batch(order, weighted):
    from composer.metrics import LanguageCrossEntropy
    from composer.models import HuggingFaceModel

    data = {name: x for name, x in rows().items() if weighted or name != "token_weight"}
    exact = copy.deepcopy(model := language_model()).double()
    for start in (0, 6):
        batch = {name: x[start : start + 6] for name, x in data.items()}
        logits, labels = exact(batch["input_ids"]).logits[:, :-1].mT, batch["labels"][:, 1:]
        losses = F.cross_entropy(logits, labels, reduction="none")
        exact.zero_grad()
        ((losses * weights(batch)).sum() / weights(batch).abs().sum()).backward()
        torch.optim.SGD(exact.parameters(), 0.5).step()

    report = fastctc.patch(model) if order == "before" else None
    wrapper = HuggingFaceModel(model, use_logits=True, metrics=[LanguageCrossEntropy()])
    gc.freeze()  # which hides the wrapper from a search of the heap
    try:
        report = report or fastctc.patch(wrapper if order == "after" else model)
    finally:
        gc.unfreeze()
    loader = DataLoader([{name: x[i] for name, x in data.items()} for i in range(12)], 6)

    def tokens(batch):
        total = weights(batch).abs().sum().item()
        return dict(total=batch["input_ids"].numel(), loss_generating=total)

    trainer = composer.Trainer(
        model=wrapper,
        train_dataloader=composer.DataSpec(loader, get_num_tokens_in_batch=tokens),
        accumulate_train_batch_on_tokens=True,
        device_train_microbatch_size=2,
        optimizers=torch.optim.SGD(wrapper.parameters(), 0.5),
        max_duration="2ba",
        device="cpu",
        progress_bar=False,
    )
    trainer.fit()
    torch.testing.assert_close(model.double().state_dict(), exact.state_dict(), rtol=0, atol=1e-4)
    of_model, of_head = report.calls.values()
    assert (of_model.ran, of_head.ran) == (6, 3)  # the metric reads the logits in every step
    assert "needed after its loss" in of_head.declined
    metric = trainer.state.train_metrics["LanguageCrossEntropy"].compute()
    assert metric.item() == pytest.approx((losses.sum() / (labels != -100).sum()).item(), rel=1e-4)
    fastctc.unpatch(model)
    assert "token_weight" not in wrapper.model_forward_args
