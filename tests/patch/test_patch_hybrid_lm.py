"""`patch` on the short convolutions of hybrid language models. The sweep has all their classes."""

import contextlib
import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

import fastctc
from devtools.cases.models import (
    HYBRID_MODELS,
    SMALL,
    assert_patch_changes_nothing,
    assert_same_step,
    language_model,
    ran,
    step,
    text_batch,
)

transformers = pytest.importorskip("transformers", "5")
BATCH = text_batch()
KINDS = ["lfm2", "mamba", "mamba2", "qwen3_next", "granitemoehybrid"]
PACKED = dict(
    input_ids=torch.tensor([[5, 6, 7, 8, 9, 10, 11]]),
    position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
    seq_idx=torch.tensor([[0, 0, 0, 1, 1, 1, 1]], dtype=torch.int32),
    use_cache=False,
)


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


def zamba():
    layers = dict(num_hidden_layers=3, layers_block_type=["mamba", "hybrid", "hybrid"])
    config = transformers.ZambaConfig(**SMALL | layers, mamba_d_state=4, use_mamba_kernels=False)
    return transformers.ZambaForCausalLM(config)


@torch.no_grad()
def treatment_of_documents(model, **changes):
    """Whether the first of two packed documents changes the second's logits."""
    given, other = PACKED | changes, PACKED["input_ids"] + 20 * (PACKED["seq_idx"] == 0)
    try:
        first, second = (
            model.eval()(**given | dict(input_ids=ids)).logits[0, 3:].clone()
            for ids in (given["input_ids"], other)
        )
    except ValueError:
        return "refused"
    return "apart" if torch.allclose(first, second, rtol=0, atol=1e-6) else "mixed"


def assert_no_refusal_is_lost(model):
    changes = [{}, dict(position_ids=None), dict(attention_mask=torch.ones(1, 7).long())]
    stock = [treatment_of_documents(model, **change) for change in changes]
    fastctc.patch(model)
    for change, before in zip(changes, stock, strict=True):
        after = treatment_of_documents(model, **change)
        assert after != "mixed" or before == "mixed", change


@pytest.mark.parametrize("kind", ["zamba", *HYBRID_MODELS])
def test_documents_that_would_be_mixed_are_still_refused(kind):
    assert_no_refusal_is_lost(zamba() if kind == "zamba" else language_model(kind))


def every_hybrid_class():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "causal_conv1d_fn" in (source := file.read_text()):
            yield from re.findall(
                r"(?m)^class (\w+For(?:CausalLM|ConditionalGeneration))\(", source
            )[:1]


@pytest.mark.release
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", list(every_hybrid_class()))
def test_no_hybrid_model_loses_a_refusal(name):
    from tiny_transformers import build

    if isinstance(built := build(name), str):
        pytest.skip(built.partition(":")[0])
    assert_no_refusal_is_lost(built[0])


@pytest.mark.parametrize(
    "change",
    [
        dict(position_ids=None),
        dict(position_ids=torch.arange(7)[None]),
        dict(position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2]])),
        dict(attention_mask=torch.ones(1, 7).long()),
    ],
    ids=["no positions", "running on", "starting elsewhere", "a padding mask"],
)
def test_lfm2_refuses_documents_that_its_attention_would_mix(change):
    fastctc.patch(model := language_model("lfm2"))
    with pytest.raises(ValueError, match="attention would mix them"):
        model(**PACKED | change)


def test_lfm2_takes_the_callers_own_mask_and_a_padded_end():
    fastctc.patch(model := language_model("lfm2"))
    documents = PACKED["seq_idx"]
    mask = (documents[:, None, :, None] == documents).tril()
    assert treatment_of_documents(model, position_ids=None, attention_mask=mask) == "apart"
    padded = documents.index_fill(1, torch.tensor(6), -1)
    assert treatment_of_documents(model, seq_idx=padded) == "apart"


def test_a_release_of_lfm2_that_mixes_documents_elsewhere_keeps_its_refusal(monkeypatch):
    from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

    forward = Lfm2MLP.forward
    monkeypatch.setattr(Lfm2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    assert_no_refusal_is_lost(language_model("lfm2"))


def test_lfm2_still_records_its_hidden_states():
    stock, model = language_model("lfm2"), language_model("lfm2")
    assert "model" in fastctc.patch(model).swapped
    found, wanted = (m(**BATCH, output_hidden_states=True).hidden_states for m in (model, stock))
    assert len(wanted) == 3
    torch.testing.assert_close(found, wanted)


@pytest.mark.release
def test_packed_rows_compiled():
    torch._dynamo.reset()
    fastctc.patch(model := language_model("lfm2"))
    compiled = torch.compile(model.model, fullgraph=True, backend="aot_eager")
    # The eager call comes first, since it installs transformers' hooks under a lock.
    wanted, found = (m(**PACKED, output_hidden_states=True) for m in (model.model, compiled))
    torch.testing.assert_close(found.hidden_states, wanted.hidden_states)
    with pytest.raises(Exception, match="attention would mix them"):
        compiled(**PACKED | dict(position_ids=None))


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
