"""A tokenizer, rows and settings for the real trainers of transformers and TRL."""

import pytest
import torch

WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", *(f"w{i}" for i in range(92))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} </s> {% endgeneration %}{% else %}{{ m.content }} {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
SETTINGS = dict(per_device_train_batch_size=2, per_device_eval_batch_size=2, max_steps=3)
SETTINGS |= dict(gradient_accumulation_steps=2, learning_rate=0.1, optim="sgd", max_grad_norm=0)
SETTINGS |= dict(logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
SETTINGS |= dict(use_cpu=True, bf16=False, gradient_checkpointing=False)


def tokenizer(side="right"):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", mask_token="w91")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, padding_side=side, **special
    )


def token_rows(count=12, weighted=False, length=None):
    """Of unequal lengths, and with weights whose totals differ widely."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for i in range(count):
        ids = torch.randint(5, 96, (length or 5 + i * 3 % 7,), generator=generator).tolist()
        rows.append(dict(input_ids=ids, labels=[-100] * (i % 3) + ids[i % 3 :]))
        weight = torch.rand(len(ids), generator=generator) * 0.01 * (1 + i % 4) ** 2
        rows[-1] |= dict(token_weight=weight.tolist()) if weighted else {}
    return rows


def trainer_for(folder, model, rows, collator=None, cls=None, more=None, **settings):
    import transformers

    cls = cls or transformers.Trainer
    seq2seq = cls is transformers.Seq2SeqTrainer
    config = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    collator = collator or transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    data = dict(train_dataset=rows, eval_dataset=rows[:4], data_collator=collator)
    return cls(model, config(folder, **SETTINGS | settings), **data | (more or {}))


def weighted_mean(model, rows, smoothing=0.0, shift=True):
    """The loss of these rows, each run alone."""
    losses = 0
    total = 0
    for row in rows:
        ids, labels, weight = (
            torch.tensor(row[k]) for k in ("input_ids", "labels", "token_weight")
        )
        logits = model(input_ids=ids[None], labels=labels[None]).logits[0]
        if shift:
            logits = logits[:-1]
            labels = labels[1:]
            weight = weight[1:]
        options = dict(reduction="none", label_smoothing=smoothing)
        losses += (weight * torch.nn.functional.cross_entropy(logits, labels, **options)).sum()
        total += weight[labels != -100].abs().sum()
    return losses / total


def parameters(model):
    found = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    return {
        n: p.full_tensor() if hasattr(p, "full_tensor") else p.clone() for n, p in found.items()
    }


def trained(trainer):
    """What it logs, but for times, and how far each parameter moves."""
    before = parameters(trainer.model)
    trainer.train()
    timed = ("time", "second", "flos")
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in timed)}
        for entry in trainer.state.log_history
    ]
    return logs, {name: p - before[name] for name, p in parameters(trainer.model).items()}


def assert_same_moves(actual, wanted, tolerance=1e-3):
    assert actual.keys() == wanted.keys()
    largest = max(move.norm() for move in wanted.values())
    assert largest > 1e-4
    for name, move in wanted.items():
        assert (actual[name] - move).norm() <= tolerance * (move.norm() + 0.01 * largest), name


def assert_same_training(actual, wanted, tolerance=1e-3):
    for ours, theirs in zip(actual[0], wanted[0], strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10)
    assert_same_moves(actual[1], wanted[1], tolerance)


def assert_one_weighted_step(trainer, stock, rows, **options):
    """`trainer` takes all the rows in one step of SGD, and `stock` is its model's twin."""
    loss = weighted_mean(stock, rows, **options)
    loss.backward()
    wanted = {n: -0.1 * p.grad for n, p in stock.named_parameters() if p.requires_grad}
    logs, moves = trained(trainer)
    assert logs[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_moves(moves, wanted)
