"""Teaches a Parakeet transducer to write as your transcripts do, here in lower case.

    python examples/finetune_transducer.py clips.jsonl

Only the predictor and the joiner learn, so a CPU is enough. The model takes 2.5 GB on disk.
"""

import argparse
import random
from pathlib import Path

import torch
import transformers

import fastctc
from clips import RATE, Clip, read_manifest

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def transcribe(
    model: transformers.PreTrainedModel, processor: transformers.ProcessorMixin, clip: Clip
) -> str:
    model.eval()
    inputs = processor([clip.audio], sampling_rate=RATE, return_tensors="pt").to(DEVICE)
    generated = model.generate(**inputs, max_new_tokens=500, return_dict_in_generate=True)
    text: str = processor.decode(generated.sequences[0], skip_special_tokens=True)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="runs/transducer")
    options = parser.parse_args()

    transformers.set_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.ParakeetForTDT.from_pretrained(options.model).to(DEVICE)
    model.encoder.requires_grad_(False)
    print(fastctc.patch(model))  # the joiner and the loss become linear_rnnt_loss

    clips = read_manifest(options.manifest)
    print("before:", transcribe(model, processor, clips[0]))

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    model.train()
    model.encoder.eval()  # so that its batch norms stay as they are too
    for step in range(1, options.steps + 1):
        chosen = random.choices(clips, k=2)
        audio = [clip.audio for clip in chosen]
        texts = [clip.text.lower() for clip in chosen]
        batch = processor(audio, texts, sampling_rate=RATE, return_tensors="pt").to(DEVICE)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")

    print("after:", transcribe(model, processor, clips[0]))
    model.save_pretrained(options.out)
    processor.save_pretrained(options.out)


if __name__ == "__main__":
    main()
