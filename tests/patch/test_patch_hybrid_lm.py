"""`patch` on the short convolutions of hybrid language models. The sweep has all their classes."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch.profiler import profile

import fastctc
from patch_cases import (
    assert_patch_changes_nothing,
    assert_same_step,
    language_model,
    ran,
    step,
    text_batch,
)

pytest.importorskip("transformers", "5")
BATCH = text_batch()
KINDS = ["lfm2", "mamba", "mamba2", "qwen3_next", "granitemoehybrid"]


def mixers(report):
    return [report.calls[name] for name, what in report.swapped.items() if "causal_conv1d" in what]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_stock_model_without_torchs_convolution(kind, use_cache):
    model, other = language_model(kind), language_model(kind)
    batch = BATCH | dict(use_cache=use_cache, attention_mask=(BATCH["labels"] != -100).long())
    report = assert_patch_changes_nothing(model, batch, 2e-4)
    assert ([(used.ran, used.declined) for used in mixers(report)], report.left) == (
        [(1, None)],
        {},
    )
    for each, uses_torchs in ((model, False), (other, True)):
        with profile() as events:
            step(each, batch)
        assert any(event.name == "aten::conv1d" for event in events.events()) == uses_torchs


@pytest.mark.parametrize("kind", ["lfm2", "mamba2"])
def test_cached_decoding_stays_theirs(kind, calls):
    stock, model = language_model(kind).eval(), language_model(kind).eval()
    report, options = fastctc.patch(model), dict(max_new_tokens=4, do_sample=False)
    assert torch.equal(*(m.generate(BATCH["input_ids"], **options) for m in (model, stock)))
    assert (ran(calls), mixers(report)[0].declined) == ([], "it was in eval mode, with a cache")


def test_a_packed_lfm2_batch_equals_its_documents_run_alone():
    exact = copy.deepcopy(model := language_model("lfm2")).double()
    sizes, ids = [5, 1, 2, 7], text_batch(1, 15)["input_ids"]

    def alone():
        logits = torch.cat([exact(part).logits for part in ids.split(sizes, 1)], 1)
        return [torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:]).float()]

    positions = torch.cat([torch.arange(size) for size in sizes])[None]
    labels, documents = ids.where(positions > 0, -100), (positions == 0).cumsum(1).int() - 1
    batch = dict(input_ids=ids, labels=labels, position_ids=positions, seq_idx=documents)
    fastctc.patch(model)
    assert_same_step(step(model, batch | dict(use_cache=False)), step(exact, {}, alone), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_copy_in_bfloat16(reentrant, calls):
    stock = language_model("lfm2")
    fastctc.patch(model := copy.deepcopy(stock))
    model = pickle.loads(pickle.dumps(model))
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(step(model, BATCH), step(stock, BATCH), 8e-2)
    assert [ran(calls).count(name) for name in ("conv_forward", "conv_backward")] == [2, 1]


@pytest.mark.filterwarnings("ignore:fastctc's ops did not run")
@pytest.mark.parametrize("what", ["a function of its file", "its forward"])
def test_later_changes_to_transformers_are_followed(what, monkeypatch):
    from transformers.models.lfm2 import modeling_lfm2 as home

    stock, model, forward = (
        language_model("lfm2"),
        language_model("lfm2"),
        home.Lfm2ShortConv.forward,
    )
    fastctc.patch(model)
    if what == "its forward":
        monkeypatch.setattr(home.Lfm2ShortConv, "forward", lambda *a, **k: 2 * forward(*a, **k))
    else:
        monkeypatch.setattr(home, "apply_mask_to_padding_states", lambda x, mask: 2 * x)
    assert_same_step(step(model, BATCH), step(stock, BATCH), 2e-4)


def test_packed_rows_with_a_cache_stay_theirs(calls):
    report = fastctc.patch(model := language_model("lfm2"))
    with contextlib.suppress(ValueError):  # which later releases raise
        model(**BATCH, seq_idx=torch.zeros(2, 9, dtype=torch.int32), use_cache=True)
    assert "pass use_cache=False" in mixers(report)[0].declined
    assert "conv_forward" not in ran(calls)


def test_another_activation_stays_theirs():
    with pytest.warns(UserWarning, match="another activation than SiLU"):
        assert_patch_changes_nothing(language_model("mamba", hidden_act="gelu"), BATCH, 2e-4)


@pytest.mark.release
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled(checkpointed, calls):
    torch._dynamo.reset()
    model, batch = language_model("lfm2"), BATCH | dict(use_cache=False)
    if checkpointed:
        model.gradient_checkpointing_enable()
    wanted = step(model, batch)
    fastctc.patch(model)
    # The stock mixer cannot be checkpointed in one graph either.
    compiled = torch.compile(model, fullgraph=not checkpointed, backend="aot_eager")
    assert_same_step(step(model, batch, compiled), wanted, 1e-4)
    assert "conv_backward" in ran(calls)
