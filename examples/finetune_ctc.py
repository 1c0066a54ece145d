"""Fine-tunes a CTC model on audio clips, and prints its word error rate before and after.

python examples/finetune_ctc.py clips.jsonl
"""

import argparse
import random
from pathlib import Path

import torch
import transformers
from rapidfuzz.distance import Levenshtein

import fastctc
from clips import RATE, Clip, read_manifest

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def label(processor: transformers.ProcessorMixin, clip: Clip) -> list[int]:
    """wav2vec2 writes capitals, and ends every word with its delimiter, the last one too."""
    tokenizer = processor.tokenizer
    tokens: list[int] = tokenizer(clip.text.upper()).input_ids
    if tokenizer.unk_token_id in tokens:
        known = " ".join(sorted(tokenizer.get_vocab()))
        raise SystemExit(f"the model cannot spell {clip.text.upper()!r} with its tokens: {known}")
    return [*tokens, tokenizer.word_delimiter_token_id]


@torch.no_grad()
def word_error_rate(
    model: transformers.PreTrainedModel, processor: transformers.ProcessorMixin, clips: list[Clip]
) -> float:
    model.eval()
    errors = 0
    words = 0
    for clip in clips:
        inputs = processor(clip.audio, sampling_rate=RATE, return_tensors="pt").to(DEVICE)
        logits = model(**inputs).logits
        tokens, lengths = fastctc.ctc_greedy_decode(logits, blank=model.config.pad_token_id)
        heard = processor.decode(tokens[0, : lengths[0]], group_tokens=False)
        spoken = clip.text.upper().split()
        errors += Levenshtein.distance(heard.split(), spoken)
        words += len(spoken)
    return errors / max(words, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--eval", type=Path, help="the clips to score (default: the same ones)")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", default="runs/ctc")
    options = parser.parse_args()

    transformers.set_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    # This checkpoint lacks the vector that SpecAugment writes over the frames that it hides.
    model = transformers.AutoModelForCTC.from_pretrained(
        options.model, apply_spec_augment=False, ctc_loss_reduction="mean", ctc_zero_infinity=True
    ).to(DEVICE)
    model.freeze_feature_encoder()
    print(fastctc.patch(model))

    clips = read_manifest(options.manifest)
    examples = [(clip.audio, label(processor, clip)) for clip in clips]
    scored = read_manifest(options.eval) if options.eval else clips
    print(f"word error rate before: {word_error_rate(model, processor, scored):.1%}")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model.train()
    for step in range(1, options.steps + 1):
        audio, tokens = random.choice(examples)
        inputs = processor(audio, sampling_rate=RATE, return_tensors="pt").to(DEVICE)
        loss = model(**inputs, labels=torch.tensor([tokens], device=DEVICE)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")

    print(f"word error rate after: {word_error_rate(model, processor, scored):.1%}")
    model.save_pretrained(options.out)  # which loads without fastctc
    processor.save_pretrained(options.out)


if __name__ == "__main__":
    main()
