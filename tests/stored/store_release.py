"""Stores the public signatures of the installed fastctc, and pickles of its modules and of models
that it has patched, each with a batch and the loss and gradients that it gave.

    PYTHONPATH=. python tests/stored/store_release.py tests/stored/COMMIT

Never write a folder again: users have files like those in it.
"""

import gzip
import inspect
import json
import sys
from pathlib import Path

import torch
from torch import nn

import fastctc
from devtools.cases.models import (
    NO_DROPOUT,
    language_model,
    other_model,
    owsm_batch,
    owsm_model,
    text_batch,
    with_lora,
)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def signatures():
    """A Function's `apply` takes the arguments of its `forward`."""
    found = {}
    for name in set(fastctc.__all__) - {"autograd"}:
        found[name] = parameters(member := getattr(fastctc, name))
        if isinstance(member, type) and issubclass(member, nn.Module):
            found[f"{name}.forward"] = parameters(member.forward)
    for name in fastctc.autograd.__all__:
        found[f"autograd.{name}.forward"] = parameters(getattr(fastctc.autograd, name).forward)
    return dict(sorted(found.items()))


def step(model, batch):
    """The sum of the first result's squares, and its gradients."""
    model.zero_grad()
    torch.manual_seed(0)
    floats = [v for v in batch.values() if v.is_floating_point()]
    leaves = [x.requires_grad_() for x in floats if not list(model.parameters())]
    leaves += [p for p in model.parameters() if p.requires_grad]
    result = model(**{k: v.clone() for k, v in batch.items()})
    loss = (result if torch.is_tensor(result) else result[0]).square().sum()
    grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return loss.detach(), torch.cat([grad.flatten() for grad in grads])


def modules():
    x, target = torch.randn(2, 9, 6), torch.randint(6, (2, 9))
    labels = dict(targets=1 + target[:, :3] % 4, input_lengths=torch.tensor([9, 7]))
    labels["target_lengths"] = torch.tensor([3, 2])
    tokens, frames = dict(input=x, target=target), dict(x=x, lengths=labels["input_lengths"])
    smooth = dict(label_smoothing=0.1, z_loss=0.01, softcap=5.0, weight=torch.rand(6))
    ctc = fastctc.CTCLoss(5, "sum", True, from_logits=True, batch_first=True)
    yield "CTCLoss", ctc, dict(log_probs=x, **labels)
    yield "CrossEntropyLoss", fastctc.CrossEntropyLoss(dim=-1, **smooth), tokens
    head = fastctc.LinearCrossEntropyLoss(6, 6, bias=True, logit_scale=0.5, **smooth)
    yield "LinearCrossEntropyLoss", head, tokens
    yield "LinearCTCLoss", fastctc.LinearCTCLoss(6, 7, blank=6), dict(hidden=x, **labels)
    yield "DepthwiseConv1d", fastctc.DepthwiseConv1d(6, 4, padding=(1, 2), residual=True), frames
    yield "ConvGate", fastctc.ConvGate(6, 3, activation="gelu", dropout_p=0.2), frames
    yield "GluConv1d", fastctc.GluConv1d(3, 3, padding="causal"), frames
    yield "LinearLogProbs", fastctc.LinearLogProbs(6, 6, bias=True, temperature=0.7), tokens
    stock = dict(log_probs=x.transpose(0, 1).log_softmax(-1), **labels)
    yield "patched-CTCLoss", nn.CTCLoss(), stock
    yield "patched-CrossEntropyLoss", nn.CrossEntropyLoss(), tokens | dict(input=x.mT)
    yield "patched-Conv1d", nn.Conv1d(6, 6, 3, padding=1, groups=6), dict(input=x.mT)


def models():
    import transformers
    from espnet2.asr.layers.cgmlp import ConvolutionalSpatialGatingUnit

    yield "patched-transformers-llama", language_model(hidden_size=8), text_batch()
    narrow = dict(hidden_size=8, intermediate_size=8)
    weighted = text_batch() | dict(token_weight=torch.rand(2, 9))
    yield "patched-transformers-weighted", language_model("gemma2", head_dim=4, **narrow), weighted
    yield "patched-transformers-lora", with_lora(language_model(**narrow), "lora"), text_batch()
    yield "patched-transformers-lfm2", language_model("lfm2", **narrow), text_batch()
    yield "patched-transformers-t5", *other_model("t5")
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    batch = dict(input_features=torch.randn(2, 64, 8), labels=torch.randint(1, 6, (2, 3)))
    batch["attention_mask"] = torch.ones(2, 64, dtype=torch.int64)
    config = transformers.Wav2Vec2BertConfig(
        vocab_size=7, feature_projection_input_dim=8, **sizes, **NO_DROPOUT
    )
    yield "patched-transformers-wav2vec2-bert", transformers.Wav2Vec2BertForCTC(config), batch
    encoder = dict(**sizes, num_mel_bins=8, subsampling_conv_channels=2, layerdrop=0.0)
    config = transformers.ParakeetCTCConfig(vocab_size=7, pad_token_id=6, encoder_config=encoder)
    yield "patched-transformers-parakeet", transformers.ParakeetForCTC(config), batch
    owsm = owsm_model(width=4, layers=2, heads=[1], encoder=dict(max_pos_emb_len=50))
    for part in owsm.modules():  # tables of thousands of positions
        if torch.is_tensor(getattr(part, "pe", None)):
            part.pe = part.pe[:, :50].clone()
    yield "patched-espnet2-owsm", owsm, owsm_batch(frames=(70, 60), size=2)
    unit = ConvolutionalSpatialGatingUnit(8, 3, 0.0, False, "identity")
    yield "patched-espnet2-gating", unit, dict(x=torch.randn(2, 9, 8))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    torch.manual_seed(0)
    for name, model, batch in (*modules(), *models()):
        report = fastctc.patch(model) if name.startswith("patched") else None
        stored = dict(model=model, batch=batch, step=step(model, batch), report=report)
        with gzip.open(folder / f"{name}.pt.gz", "wb") as file:
            torch.save(stored, file)
