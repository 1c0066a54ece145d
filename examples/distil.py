"""Distils a language model into a smaller one, on text that the teacher writes itself.

    python examples/distil.py

The student starts as the teacher's first two layers. Neither model's full logits are ever formed.
"""

import argparse
from collections.abc import Iterator

import torch
import transformers
from torch import Tensor

import fastctc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 4


def write_batches(teacher: transformers.PreTrainedModel) -> Iterator[Tensor]:
    while True:
        yield from write_texts(teacher, 16 * BATCH).split(BATCH)


def write_texts(teacher: transformers.PreTrainedModel, count: int) -> Tensor:
    """`(count, 33)` tokens. The first of each row is random."""
    starts = torch.randint(teacher.config.vocab_size, (count, 1), device=DEVICE)
    texts: Tensor = teacher.generate(
        starts,
        attention_mask=torch.ones_like(starts),
        do_sample=True,
        min_new_tokens=32,
        max_new_tokens=32,
    )
    return texts


def divergence(
    student: transformers.PreTrainedModel, teacher: transformers.PreTrainedModel, tokens: Tensor
) -> Tensor:
    """The mean of KL(teacher, student) over the tokens. With padding, pass `mask` too."""
    with torch.no_grad():
        teachers_hidden = teacher.base_model(tokens).last_hidden_state
    hidden = student.base_model(tokens).last_hidden_state
    return fastctc.linear_distillation_loss(
        hidden, student.lm_head.weight, teachers_hidden, teacher.lm_head.weight
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the teacher")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--out", default="runs/student")
    options = parser.parse_args()

    transformers.set_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    teacher = load(options.model).to(DEVICE).eval()
    student = load(options.model, num_hidden_layers=2).to(DEVICE).eval()
    batches = write_batches(teacher)
    held_out = next(batches)
    with torch.no_grad():
        print(f"divergence before: {divergence(student, teacher, held_out):.4f}")

    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-4)
    student.train()
    for step in range(1, options.steps + 1):
        loss = divergence(student, teacher, next(batches))
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")

    student.eval()
    with torch.no_grad():
        print(f"divergence after: {divergence(student, teacher, held_out):.4f}")
    student.save_pretrained(options.out)
    transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(options.out)


if __name__ == "__main__":
    main()
