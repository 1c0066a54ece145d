"""Puts the `speech` task together, and says what it measures."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn

from fastctc.train.files.notes import Notes
from fastctc.train.options import SpeechOptions
from fastctc.train.owsm import PRESETS, Config, Outputs
from fastctc.train.parallel.processes import say
from fastctc.train.speech.data import Clip, SpeechBatch, SpeechData
from fastctc.train.speech.manifest import read_entries
from fastctc.train.speech.model import SpeechModel
from fastctc.train.speech.vocabulary import Vocabulary
from fastctc.train.task import Objective, Recipe, Task


def speech_task(options: SpeechOptions, shards: int) -> Task[Clip, SpeechBatch]:
    notes = Notes()
    held_out_notes = Notes()
    entries = read_entries(options.manifest, notes)
    held_out = read_entries(options.eval, held_out_notes) if options.eval else []

    token_list = options.init.with_name("tokens.txt") if options.init else None
    vocabulary = Vocabulary(options.tokenizer, token_list, [entry.transcript for entry in entries])
    config = PRESETS[options.preset]
    config = replace(config, classes=max(config.classes, len(vocabulary.tokens)))
    if options.dropout is not None:
        config = replace(config, dropout=options.dropout)

    model = SpeechModel(config, vocabulary, options, for_shards=shards > 0)
    if options.init:
        model.start_from(options.init, options.preset)
    else:
        model.fit_statistics(entries)
    data = SpeechData(entries, held_out, vocabulary, config)

    size = sum(parameter.numel() for parameter in model.module.parameters())
    say(f"{options.manifest}: {len(entries):,} clips; {options.preset}: {size:,} parameters")
    notes.report(options.manifest, "clips")
    held_out_notes.report(options.eval, "clips")
    return Task(
        data=data,
        model=model,
        objective=CtcObjective(config, vocabulary),
        recipe=Recipe(betas=(0.9, 0.98), eps=1e-6, first_loss_scale=2.0**6, schedule=_schedule),
        settings={"preset": options.preset},
    )


def _schedule(step: int, warmup: int) -> float:
    """Rises to a quarter in the first half of the warm-up and to 1 in the second, then decays."""
    if step >= warmup:
        return float((max(warmup, 1) / step) ** 0.5)
    if 2 * step <= warmup:
        return 0.5 * step / warmup
    return 0.25 + 0.75 * (2 * step - warmup) / warmup


class CtcObjective(Objective[SpeechBatch]):
    """The mean of the heads' losses. An evaluation also counts the errors of greedy decoding."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self.head_layers = (*config.conditioned, config.layers)
        self.vocabulary = vocabulary

    def measure(
        self, module: nn.Module, batch: SpeechBatch, normalizers: Sequence[float]
    ) -> dict[str, Tensor]:
        outputs: Outputs = module(batch.inputs, normalizers, decode=not module.training)
        measured = {"loss": outputs.losses.mean()}
        for layer, loss in zip(self.head_layers, outputs.losses.detach(), strict=True):
            measured[f"loss_layer{layer}"] = loss
        if module.training:
            return measured

        errors = 0
        characters = 0
        for path, text in zip(outputs.paths, batch.texts, strict=True):
            if text is not None:
                errors += Levenshtein.distance(self.vocabulary.read_path(path), text)
                characters += len(text)
        measured["errors"] = torch.tensor(errors, device=outputs.losses.device)
        measured["characters"] = torch.tensor(characters, device=outputs.losses.device)
        return measured

    def summarize(self, sums: dict[str, float]) -> dict[str, float]:
        error_rate = sums["errors"] / sums["characters"] if sums["characters"] else math.nan
        return {"loss": sums["loss"], "cer": error_rate, "too_short": sums["too_short"]}
