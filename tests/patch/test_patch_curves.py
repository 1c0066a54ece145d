"""Models trained on real speech follow the same curve patched and stock."""

import copy
import json

import pytest
import torch

import fastctc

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


def curves(stock, batches, rate):
    """The report, and each step's loss patched and stock."""
    report, found = fastctc.patch(patched := copy.deepcopy(stock)), ([], [])
    for model, losses in zip((patched, stock), found, strict=True):
        optimizer = torch.optim.AdamW(model.train().parameters(), rate)
        for batch in batches:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    worst = max(abs(a / b - 1) for a, b in zip(*found, strict=True))
    print(f"from {found[0][0]:.4f} to {found[0][-1]:.4f}, at most {worst:.1e} from stock's")
    assert all(used.ran == len(batches) for used in report.calls.values())
    return report, *found


def test_whisper_tiny_is_fine_tuned(clips, formed):
    name, batches = "openai/whisper-tiny", []
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    for audio, texts in clips:
        features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
        text = processor.tokenizer(texts, padding=True, return_tensors="pt")
        labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
        batches.append(dict(input_features=features, labels=labels))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    report, ours, wanted = curves(model, batches * 2, 3e-5)
    assert ours == pytest.approx(wanted, rel=1e-3)
    assert sum(ours[7:]) < 0.6 * sum(ours[:7])
    assert (list(report.swapped), formed) == (["", "proj_out"], [])


def test_a_small_conformer_learns_to_spell(clips):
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
    report, ours, wanted = curves(transformers.ParakeetForCTC(config), batches * 35, 1e-3)
    assert ours[:21] == pytest.approx(wanted[:21], rel=1e-3)
    assert sum(ours[-7:]) == pytest.approx(sum(wanted[-7:]), rel=0.05)  # rounding has grown by then
    assert sum(ours[-7:]) < 0.3 * sum(ours[:7])
    assert sum("glu_conv1d" in what for what in report.swapped.values()) == 2
