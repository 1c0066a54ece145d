"""Models trained on real speech follow the same curve patched and stock."""

import copy
import json

import pytest
import torch

import fastctc
from benchmarks.measure import MIB, watch
from devtools.cases.models import assert_same_step, ran, step
from devtools.cases.transducer import recording_work
from devtools.cases.transducer_models import NO_DROPOUT, label_columns, transducer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.release


@pytest.fixture
def clips(data_folder):
    """Seven batches, each its audio and its texts."""
    import soundfile

    folder = data_folder / "speech"
    rows = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    audio = [soundfile.read(folder / row["audio"], dtype="float32")[0] for row in rows]
    texts = [row["text"] for row in rows]
    return [(audio[i : i + 3], texts[i : i + 3]) for i in range(0, len(rows), 3)]


def curve(model, batches, rate):
    """Each step's loss. It trains a copy."""
    model, losses = copy.deepcopy(model).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def gap(losses, wanted):
    return (losses / wanted - 1).abs().max().item()


def test_whisper_tiny_is_fine_tuned(clips, calls, formed):
    name, batches = "openai/whisper-tiny", []
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    for audio, texts in clips:
        features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
        text = processor.tokenizer(texts, padding=True, return_tensors="pt")
        labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
        batches.append(dict(input_features=features, labels=labels))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    wanted, _ = curve(model, batches * 2, 3e-5), fastctc.patch(model)
    ours = curve(model, batches * 2, 3e-5)
    print(f"from {ours[0]:.3f} to {ours[-1]:.3f}, within {gap(ours, wanted):.1e} of stock's")
    assert gap(ours, wanted) < 1e-3
    assert ours[7:].sum() < 0.6 * ours[:7].sum()
    assert (ran(calls).count("token_chunk"), formed) == (14, [])


def test_a_small_conformer_learns_to_spell(clips, calls):
    extractor, letters = transformers.SeamlessM4TFeatureExtractor(), " 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    batches = []
    for audio, texts in clips:
        batch = dict(extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt"))
        spelled = [torch.tensor([letters.index(letter) for letter in text]) for text in texts]
        batches.append(batch | dict(labels=torch.nn.utils.rnn.pad_sequence(spelled, True, 28)))
    encoder = dict(hidden_size=96, num_hidden_layers=2, num_attention_heads=2, num_mel_bins=160)
    encoder |= dict(intermediate_size=192, subsampling_factor=2, subsampling_conv_channels=4)
    encoder |= dict.fromkeys(
        ("dropout", "layerdrop", "activation_dropout", "attention_dropout"), 0.0
    )
    config = transformers.ParakeetCTCConfig(vocab_size=29, pad_token_id=28, encoder_config=encoder)
    model, batches = transformers.ParakeetForCTC(config), batches * 35
    wanted, nudged = curve(model, batches, 1e-3), copy.deepcopy(model)
    for weight in nudged.parameters():  # by one rounding, which training amplifies as it does ours
        weight.data *= 1 + 1e-7 * torch.randn_like(weight)
    control, _ = curve(nudged, batches, 1e-3), fastctc.patch(model)
    ours = curve(model, batches, 1e-3)
    for name, losses in dict(patched=ours, nudged=control, stock=wanted).items():
        gaps = [f"{gap(losses[:steps], wanted[:steps]):.1e}" for steps in (35, 70, 140, 245)]
        print(f"{name}: from {losses[:7].mean():.3f} to {losses[-7:].mean():.3f}; gaps {gaps}")
    assert gap(ours[:70], wanted[:70]) < 1e-3
    assert gap(ours, wanted) < max(1e-3, 4 * gap(control, wanted))
    assert ours[-7:].sum() < 0.1 * ours[:7].sum()
    assert ran(calls).count("conv_backward") == 2 * len(batches)


def test_parakeet_tdt_has_stocks_loss_and_gradients(clips, calls, formed):
    """The model has 0.6 billion parameters, and this takes about 10 GB."""
    name = "nvidia/parakeet-tdt-0.6b-v3"
    config = transformers.AutoConfig.from_pretrained(name)
    config.encoder_config.update(NO_DROPOUT)
    model = transformers.ParakeetForTDT.from_pretrained(name, config=config).train()
    audio, texts = clips[0]
    batch = transformers.AutoProcessor.from_pretrained(name)(
        audio, [text.capitalize() for text in texts], sampling_rate=16_000, return_tensors="pt"
    )

    def measured(title):
        model.zero_grad()
        watched = watch(lambda: step(model, batch), torch.device("cpu"))
        print(f"{title}: loss {watched.result.loss:.6f}, {watched.seconds:.1f} s,", end=" ")
        print(f"{watched.peak_bytes / MIB:.0f} MiB")
        return watched

    stock, report = measured("stock"), fastctc.patch(model)
    patched = measured("patched")
    assert_same_step(patched.result, stock.result, 1e-3)
    assert patched.peak_bytes < stock.peak_bytes
    assert (report.calls["joint"].ran, report.left, formed) == (1, {}, [])
    assert "joiner_scores" in ran(calls)  # the bound by which it skips cells


def test_parakeet_ctc_has_stocks_loss_gradients_and_transcripts(clips, calls):
    name = "nvidia/parakeet-ctc-0.6b"
    config = transformers.AutoConfig.from_pretrained(name)
    config.encoder_config.update(NO_DROPOUT)
    model = transformers.ParakeetForCTC.from_pretrained(name, config=config, dtype=torch.float32)
    audio, texts = clips[0]
    processor = transformers.AutoProcessor.from_pretrained(name)
    lower = [text.lower() for text in texts]
    batch = processor(audio, lower, sampling_rate=16_000, return_tensors="pt")
    frames = model.encoder._get_subsampling_output_length(batch["attention_mask"].sum(-1))
    assert frames.min() < frames.max()  # it has padding
    decoded = []

    def decode(module, inputs, outputs):
        tokens, _ = fastctc.ctc_greedy_decode(outputs.logits, frames, blank=config.pad_token_id)
        decoded.append(tokens)

    model.train().register_forward_hook(decode)
    stock = step(model, batch)
    model.zero_grad()
    fastctc.patch(model)
    patched = step(model, batch)
    # A batch norm follows these, so their true gradient is zero, and both give only rounding.
    biases = [name for name in stock.grads if name.endswith("depthwise_conv.bias")]
    ours, theirs = (torch.cat([each.grads.pop(n) for n in biases]) for each in (patched, stock))
    largest = max(gradient.norm() for gradient in stock.grads.values())
    print(f"biases {ours.norm():.1e}, stock's {theirs.norm():.1e}, the largest {largest:.1e}")
    assert ours.norm() < 1e-3 * largest
    assert_same_step(patched, stock, 1e-3)
    assert torch.equal(*decoded)
    shortest = decoded[1][1]
    heard = processor.tokenizer.decode(shortest[shortest >= 0], group_tokens=False)
    assert heard.endswith("being comparatively modern")
    assert {"subsample_backward", "conv_backward", "ctc_forward"} <= set(ran(calls))


def test_a_small_transducer_learns_and_needs_fewer_cells(clips, formed):
    """Its tokens are the words of the clips, among many that never come."""
    extractor, tokens = transformers.SeamlessM4TFeatureExtractor(), 512
    words = sorted({word for _, texts in clips for text in texts for word in text.split()})
    batches = []
    for audio, texts in clips:
        batch = dict(extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt"))
        labels = [torch.tensor([words.index(word) for word in text.split()]) for text in texts]
        batches.append(batch | label_columns(labels, blank=tokens - 1))
    encoder = dict(hidden_size=64, num_hidden_layers=1, num_attention_heads=2, num_mel_bins=160)
    encoder |= dict(intermediate_size=128, subsampling_conv_channels=4, initializer_range=0.1)
    model, batches = transducer("tdt", tokens, encoder, decoder_hidden_size=96), batches * 30
    wanted, nudged = curve(model, batches, 3e-3), copy.deepcopy(model)
    for weight in nudged.parameters():
        weight.data *= 1 + 1e-7 * torch.randn_like(weight)
    control, _ = curve(nudged, batches, 3e-3), fastctc.patch(model)

    shares = []  # of the cells, in each epoch: forward, and backward

    def epochs():
        for start in range(0, len(batches), len(clips)):
            with recording_work() as work:
                yield from batches[start : start + len(clips)]
            shares.append((work.forward_cells() / cells, work.backward_cells() / cells))

    cells = 0
    for batch in batches[: len(clips)]:
        frames = model._get_subsampling_output_length(batch["attention_mask"].sum(1))
        cells += int((frames * ((batch["labels"] != tokens - 1).sum(1) + 1)).sum())
    ours = curve(model, epochs(), 3e-3)
    for name, losses in dict(patched=ours, nudged=control, stock=wanted).items():
        gaps = [f"{gap(losses[:steps], wanted[:steps]):.1e}" for steps in (35, 70, 140, 210)]
        print(f"{name}: from {losses[:7].mean():.3f} to {losses[-7:].mean():.3f}; gaps {gaps}")
    print("shares of the cells:", *(f"{one:.2f}/{other:.2f}" for one, other in shares))
    assert gap(ours[:14], wanted[:14]) < 1e-4  # after these, the nudge too has begun to show
    assert gap(ours, wanted) < max(1e-3, 4 * gap(control, wanted))
    assert ours[-7:].sum() < 0.1 * ours[:7].sum()
    assert all(last < 0.75 * first for first, last in zip(shares[0], shares[-1], strict=True))
    assert not formed
