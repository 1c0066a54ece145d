"""Puts the `text` task together, and says what it measures."""

from collections.abc import Sequence

import transformers
from torch import Tensor, nn

from fastctc.train.files.notes import Notes
from fastctc.train.options import TextOptions
from fastctc.train.parallel.processes import say
from fastctc.train.task import Objective, Recipe, Task
from fastctc.train.text.data import TextBatch, TextData
from fastctc.train.text.model import TextModel
from fastctc.train.text.pretrained import Pretrained
from fastctc.train.text.windows import Window, read_windows


def text_task(options: TextOptions, shards: int) -> Task[Window, TextBatch]:
    transformers.utils.logging.disable_progress_bar()
    pretrained = Pretrained(options, shards)
    tokenizer = pretrained.tokenizer
    context = pretrained.context
    classes = len(pretrained.lm.get_input_embeddings().weight)

    notes = Notes()
    held_out_notes = Notes()
    windows = read_windows(options.data, tokenizer, context, classes, notes)
    held_out = []
    if options.eval:
        held_out = read_windows(options.eval, tokenizer, context, classes, held_out_notes)
    data = TextData(windows, held_out)

    targets = sum(window.targets for window in windows)
    say(f"{options.data}: {len(windows):,} windows, {targets:,} targets")
    notes.report(options.data, "documents")
    held_out_notes.report(options.eval, "documents")
    return Task(
        data=data,
        model=TextModel(pretrained, options, trial_batch=data.collate([], None)),
        objective=NextTokenObjective(),
        recipe=Recipe(betas=(0.9, 0.999), eps=1e-8, first_loss_scale=2.0**12, schedule=_schedule),
        settings={"context": context, "lora": options.lora, "lora_rank": options.lora_rank},
    )


def _schedule(step: int, warmup: int) -> float:
    """Rises linearly, and then stays at the peak."""
    return step / max(step, warmup)


class NextTokenObjective(Objective[TextBatch]):
    def measure(
        self, module: nn.Module, batch: TextBatch, normalizers: Sequence[float]
    ) -> dict[str, Tensor]:
        normalizer = normalizers[0] or 1.0  # Held-out data may have no target at all.
        return {"loss": module(batch.tokens, batch.labels, batch.weight, normalizer)}
