"""The real whisper-tiny, fine-tuned on real speech, patched and stock."""

import copy
import json

import pytest
import torch

import fastctc

transformers = pytest.importorskip("transformers")


@pytest.mark.release
def test_fine_tuning_follows_the_stock_curve(data_folder, formed):
    import soundfile

    name, folder = "openai/whisper-tiny", data_folder / "speech"
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(name).train()
    clips = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]

    def batch(clips):
        audio = [soundfile.read(folder / clip["audio"], dtype="float32")[0] for clip in clips]
        features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
        text = processor.tokenizer([c["text"] for c in clips], padding=True, return_tensors="pt")
        labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
        return dict(input_features=features, labels=labels)

    def curve(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-5), []
        for each in batches * 2:
            loss = model(**each).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    batches = [batch(clips[start : start + 3]) for start in range(0, len(clips), 3)]
    report = fastctc.patch(model := copy.deepcopy(stock))
    ours, wanted = curve(model), curve(stock)
    print("patched", ours, "stock", wanted, sep="\n")
    assert ours == pytest.approx(wanted, rel=1e-3)
    assert sum(ours[len(batches) :]) < 0.6 * sum(ours[: len(batches)])
    assert (report.calls["proj_out"].ran, formed) == (len(ours), [])
