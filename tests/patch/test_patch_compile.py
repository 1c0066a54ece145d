"""Patched transformers models under torch.compile."""

import pytest
import torch

import fastctc
from devtools.cases.models import (
    assert_same_step,
    language_model,
    other_model,
    ran,
    step,
    text_batch,
    with_lora,
)

pytest.importorskip("transformers")
pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("error:fastctc's ops did not run")]
BATCH = text_batch() | dict(use_cache=False)


@pytest.fixture(autouse=True)
def _reset():
    torch._dynamo.reset()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "lora"])
def test_a_causal_lm_is_fused_and_compiled_once(kind, fullgraph, weighted, calls):
    model = with_lora(language_model()) if kind == "lora" else language_model(kind)
    wanted, batch = step(model, BATCH), BATCH
    fastctc.patch(model)
    if weighted:
        batch = BATCH | dict(token_weight=torch.rand(2, 9), z_loss=0.01)
        wanted = step(model, batch)
        calls.clear()
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
    for turn in range(3):
        with torch._dynamo.config.patch(error_on_recompile=turn > 1):
            assert_same_step(step(model, batch, compiled), wanted)
    assert ran(calls).count("token_chunk") == 3
    logits = compiled(**batch).logits
    assert isinstance(logits, torch.Tensor) != fullgraph
    torch.testing.assert_close(logits[0], model(BATCH["input_ids"]).logits[0])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["bert", "bart", "wav2vec2"])
def test_other_heads_are_fused(kind, weighted, formed):
    model, batch = other_model(kind)
    wanted = step(model, batch)
    report = fastctc.patch(model)
    if weighted:
        name, shape = ("sample_weight", [2]) if kind == "wav2vec2" else ("token_weight", [2, 9])
        batch |= {name: torch.rand(shape)}
        wanted = step(model, batch)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        formed.clear()  # while it compiles, Dynamo may hold on to the logits
        assert_same_step(step(model, batch, compiled), wanted, 1e-4)
    assert ([used.ran for used in report.calls.values()], formed) == ([2 + weighted] * 2, [])


def test_one_graph_of_another_model_forms_its_logits_and_refuses_keywords():
    model, batch = other_model("bert")
    wanted = step(model, batch)
    fastctc.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="compiled with fullgraph=True"):
        assert_same_step(step(model, batch, compiled), wanted)
    with pytest.raises(Exception, match="token_weight was given, but the call is being traced"):
        compiled(**batch, token_weight=torch.rand(2, 9))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_loss_takes_the_logits_of_an_eager_model(backend):
    def call(**batch):
        return [loss(model(batch["input_ids"]).logits, batch["labels"])]

    model = language_model()
    loss = torch.compile(
        lambda z, y: torch.nn.functional.cross_entropy(z.flatten(0, 1).float(), y.flatten()),
        backend=backend,
        fullgraph=True,
    )
    wanted = step(model, BATCH, call)
    fastctc.patch(model)
    with pytest.warns(UserWarning, match="its logits were used"):
        assert_same_step(step(model, BATCH, call), wanted)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_step(step(model, BATCH, call), wanted)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_gradient_by_logits_whose_loss_is_in_the_graph_is_refused(fullgraph):
    fastctc.patch(model := language_model())
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")

    def hooked():
        outputs = compiled(**BATCH)
        outputs.logits.register_hook(torch.sin)
        outputs.loss.backward()

    def asked():
        outputs = compiled(**BATCH)
        torch.autograd.grad(outputs.loss, outputs.logits, allow_unused=True)

    for use in (hooked, asked):
        with pytest.raises(RuntimeError, match="fused inside a compiled graph"):
            use()


def test_the_record_tells_a_fused_graph_from_one_that_is_not():
    def own_loss(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits.mT, labels)

    def reason(loss_function=None):
        model = language_model()
        if loss_function:
            model.loss_function = loss_function
        report = fastctc.patch(model)
        step(model, BATCH, torch.compile(model, fullgraph=True, backend="aot_eager"))
        return report.calls["lm_head"].declined

    assert reason() is None
    with pytest.warns(UserWarning, match="compiled with fullgraph=True"):
        assert reason(own_loss) == "it was compiled with fullgraph=True"
