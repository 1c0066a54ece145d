"""`patch` on TRL's distillation trainers, and on a head whose logits go to `distillation_loss`."""

import importlib
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import fastctc
from devtools.cases.models import assert_same_step, language_model, ran, step, with_lora
from trainer_cases import SETTINGS, WORDS, assert_same_training, tokenizer, trained

pytestmark = [
    pytest.mark.filterwarnings(
        "error:fastctc", "ignore::FutureWarning", "ignore:You are importing"
    ),
    pytest.mark.usefixtures("no_collection"),
]


def words(seed, count):
    return " ".join(WORDS[5 + (seed * 31 + i * i * 7) % 90] for i in range(count))


def teacher(kind="llama"):
    """Its hidden size differs from the student's, and so do its predictions."""
    model = language_model(kind, hidden_size=48)
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(5)
    return model


@mock.patch("trl.trainer.base_trainer.send_telemetry", mock.Mock())  # it would go online
def build(folder, name, lora=False, kind="llama", **settings):
    trl = pytest.importorskip("trl", minversion="1.20")
    datasets = pytest.importorskip("datasets")
    if name == "GKD":
        home = importlib.import_module("trl.experimental.gkd")
        settings |= dict(max_new_tokens=4)
        turns = [[("user", words(i, 3)), ("assistant", words(-i, 2 + i % 4))] for i in range(16)]
        rows = [dict(messages=[dict(role=r, content=c) for r, c in each]) for each in turns]
    else:
        home = trl
        settings |= dict(max_completion_length=5)
        rows = [dict(prompt=words(i, 2 + i % 3)) for i in range(16)]
    model = language_model(kind)
    data = datasets.Dataset.from_list(rows)
    return getattr(home, f"{name}Trainer")(
        with_lora(model) if lora else model,
        teacher_model=teacher(kind),
        args=getattr(home, f"{name}Config")(str(folder), **SETTINGS | settings),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer("left"),
    )


@pytest.mark.parametrize(
    ("lora", "kind", "settings"),
    [
        (False, "llama", dict(beta=0.0, eval_strategy="steps", eval_steps=3)),
        (True, "llama", dict(beta=0.5, temperature=0.8)),
        (False, "gemma2", dict(beta=1.0)),
    ],
    ids=["full", "lora", "capped"],
)
def test_the_distillation_trainer(tmp_path, calls, lora, kind, settings):
    wanted = trained(build(tmp_path, "Distillation", lora, kind, **settings))
    assert {"loss", "entropy", "grad_norm"} <= wanted[0][0].keys()
    trainer = build(tmp_path, "Distillation", lora, kind, **settings)
    report = fastctc.patch(trainer)
    calls.clear()
    with mock.patch("trl.trainer.distillation_trainer._chunked_divergence_loss", None):
        assert_same_training(trained(trainer), wanted)
    microbatches = 6 + 2 * ("eval_steps" in settings)
    assert (list(report.swapped), report.left) == (["trainer"], {})
    assert (report.calls["trainer"].ran, report.calls["trainer"].declined) == (microbatches, None)
    assert ran(calls).count("divergence") == microbatches


@pytest.mark.parametrize("lora", [False, True])
def test_the_gkd_trainer_forms_only_the_teachers_logits(tmp_path, calls, formed, lora):
    settings = dict(beta=0.3, lmbda=0.5, eval_strategy="steps", eval_steps=3)
    wanted = trained(build(tmp_path, "GKD", lora, **settings))
    report = fastctc.patch(trainer := build(tmp_path, "GKD", lora, **settings))
    assert_same_training(trained(trainer), wanted)
    heads = [used.ran for name, used in report.calls.items() if "lm_head" in name]
    assert (report.calls["trainer"].ran, min(heads) >= 6, formed) == (8, True, [])


def test_unpatch_and_a_release_that_computes_something_else(tmp_path):
    trainer = build(tmp_path, "Distillation")
    stock = type(trainer)
    fastctc.patch(trainer)
    fastctc.unpatch(trainer)
    assert type(trainer) is stock

    home = importlib.import_module(stock.__module__)
    theirs = home._chunked_divergence_loss

    def times_the_temperatures_square(*args, **kwargs):
        loss, *rest = theirs(*args, **kwargs)
        return loss * kwargs["temperature"] ** 2, *rest

    trainer.__class__ = type("Later", (stock,), {"__module__": stock.__module__})
    with (
        mock.patch.object(home, "_chunked_divergence_loss", times_the_temperatures_square),
        pytest.warns(UserWarning, match="nothing to swap"),
    ):
        report = fastctc.patch(trainer)
    assert report.left["trainer"].startswith("TRL's own loss runs, since")


@pytest.mark.parametrize("soft", ["teacher", "probabilities"])
def test_a_swapped_head_is_fused_with_a_soft_loss(formed, soft):
    stock = nn.ModuleDict(dict(lm_head=nn.Linear(8, 30)))
    model = pickle.loads(pickle.dumps(stock))
    report = fastctc.patch(model)
    x, other = torch.randn(3, 5, 8), torch.randn(3, 30, 4)

    def loss_of(model):
        logits = (2 * model["lm_head"](x))[:, 1:].transpose(1, 2)
        if soft == "teacher":
            return [fastctc.distillation_loss(logits, other, dim=1, beta=0.5, temperature=2)]
        return [fastctc.cross_entropy(logits, other.softmax(1))]

    found, wanted = (step(each, {}, lambda each=each: loss_of(each)) for each in (model, stock))
    assert_same_step(found, wanted)
    assert (report.calls["lm_head"].ran, formed) == (1, [])
