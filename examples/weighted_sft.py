"""Supervised fine-tuning with TRL, in which each token has a weight of its own.

    python examples/weighted_sft.py

The model learns to reverse three words. The prompt does not count, the answer's fixed opening
counts a little, and the words themselves count fully.
"""

import argparse
import random

import datasets
import torch
import transformers
import trl

import fastctc

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "sun", "moon", "star", "tree", "rain"]


def make_row(tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, list[int] | list[float]]:
    words = random.sample(WORDS, 3)
    weighted_texts = [
        (f"Reverse: {' '.join(words)}.", 0.0),
        (" The answer is", 0.1),
        (f" {' '.join(reversed(words))}{tokenizer.eos_token}", 1.0),
    ]
    tokens: list[int] = []
    weights: list[float] = []
    for text, weight in weighted_texts:
        own = tokenizer(text, add_special_tokens=False).input_ids
        tokens += own
        weights += [weight] * len(own)
    # A weight belongs to the token in its own place. The model shifts both together.
    return {"input_ids": tokens, "labels": tokens, "token_weight": weights}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="runs/sft")
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = datasets.Dataset.from_list([make_row(tokenizer) for _ in range(200)])
    splits = rows.train_test_split(test_size=16, seed=0)
    settings = trl.SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=8,
        learning_rate=2e-4,
        logging_steps=5,
        save_strategy="no",
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model),
        args=settings,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        processing_class=tokenizer,
    )
    print(fastctc.patch(trainer))  # without it, the weights would be ignored

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"weighted loss before: {before:.4f}")
    print(f"weighted loss after: {after:.4f}")
    trainer.save_model()


if __name__ == "__main__":
    main()
