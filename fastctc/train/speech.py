"""The `speech` task: OWSM-CTC on a manifest of clips."""

import argparse
import itertools
import math
import random
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastctc.train.manifest import Clip, as_clip, read_entries
from fastctc.train.notes import Notes
from fastctc.train.owsm import PRESETS, Batch, Labels, OwsmCTC
from fastctc.train.owsm.features import LogMel, Normalize
from fastctc.train.parallel import say
from fastctc.train.task import Task, digest, explaining
from fastctc.train.vocabulary import NA, NO_LANGUAGE, UNKNOWN, Vocabulary


def _initialize(model: OwsmCTC, path: Path, preset: str) -> dict[str, Tensor]:
    with explaining(f"cannot read --init {path} as a state dict"):
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        state = dict(state.get("model", state))  # ESPnet's checkpoint.pth holds more
    with explaining(f"--init {path} does not fit the {preset} model"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* to a meta parameter")  # which checks the shapes
        model.load_state_dict(state)
    return state if model.embed.weight.is_meta else {}


class Speech(OwsmCTC, Task):
    adam, loss_scale = dict(betas=(0.9, 0.98), eps=1e-6), 2.0**6

    def __init__(self, options: argparse.Namespace, shards: int = 0) -> None:
        notes = Notes()
        held_out_notes = Notes()
        entries = read_entries(options.manifest, notes)
        held_out = read_entries(options.eval, held_out_notes) if options.eval else []
        listed = options.init and options.init.with_name("tokens.txt")
        vocabulary, config = Vocabulary(options.tokenizer, listed, entries), PRESETS[options.preset]
        classes = max(config.classes, len(vocabulary.tokens))
        dropout = config.dropout if options.dropout is None else options.dropout
        torch.manual_seed(options.seed)
        with torch.device("meta" if shards else "cpu"):
            super().__init__(replace(config, classes=classes, dropout=dropout), options.ops)
        self.frontend.logmel, self.normalize = LogMel(config.hop), Normalize()  # on the host
        self.blocks = [*self.prompt_encoder.encoders, *self.encoder.encoders]
        self.vocabulary, self.seed, self.initial = vocabulary, options.seed, {}
        if options.init:
            self.initial = _initialize(self, options.init, options.preset)
        else:
            sample = entries[:: math.ceil(len(entries) / 256)]  # enough for the statistics
            self.normalize.fit(self.log_mel(entry.load()) for entry in sample)
        self.constants = [*self.buffers()]

        self.examples = [as_clip(entry, vocabulary, config) for entry in entries]
        self.held_out = [as_clip(entry, vocabulary, config) for entry in held_out]
        clips = ((c.entry.samples, c.prefix, c.prompt, c.targets) for c in self.examples)
        starts = (entry.start for entry in entries if entry.start)
        weights = ((n, e.weight) for n, e in enumerate(entries) if e.weight != 1)
        chosen = (
            (n, e.channels) for n, e in enumerate(entries) if e.record.has("channel_selector")
        )
        self.data = digest(itertools.chain(vocabulary.tokens, clips, starts, weights, chosen))
        self.reading = notes.reading
        size = f"{sum(p.numel() for p in self.parameters()):,} parameters"
        say(f"{options.manifest}: {len(entries):,} clips; {options.preset}: {size}")
        notes.report(options.manifest, "clips")
        held_out_notes.report(options.eval, "clips")

    def share_of_peak(self, step: int, warm_up: int) -> float:
        """It rises to a quarter in the first half of the warm-up, then to 1, and decays."""
        if step >= warm_up:
            return float((max(warm_up, 1) / step) ** 0.5)
        return max(0.5 * step / warm_up, 0.25 + 0.75 * (2 * step - warm_up) / warm_up)

    def forward(self, batch: Any, normalizers: Sequence[float]) -> Any:  # type: ignore[override]
        """In evaluation, this also counts the errors of greedy decoding."""
        inputs, transcripts = batch
        losses, paths = super().forward(inputs, normalizers, decode=not self.training)
        heads = zip((*self.config.conditioned, self.config.layers), losses.detach(), strict=True)
        results = {"loss": losses.mean()} | {f"loss_layer{n}": loss for n, loss in heads}
        if not self.training:
            heard = [self.vocabulary.decode(n for n, _ in itertools.groupby(p)) for p in paths]
            pairs = [(a, b) for a, b in zip(heard, transcripts, strict=True) if b is not None]
            errors = sum(Levenshtein.distance(a.strip(), b) for a, b in pairs)
            counts = torch.tensor([errors, sum(len(b) for _, b in pairs)], device=losses.device)
            results |= dict(errors=counts[0], characters=counts[1])
        return results

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The layers draw in the order in which they are made, as in a model that is whole."""
        yield from zip(self.buffers(), self.constants, strict=True)
        if self.initial:
            yield from ((p, self.initial.pop(name)) for name, p in self.named_parameters())
            return
        with torch.device("meta"):
            twin = OwsmCTC(self.config)
        torch.manual_seed(self.seed)
        for ours, layer in zip(self.modules(), twin.modules(), strict=True):
            if hasattr(layer, "reset_parameters"):
                cast(nn.Linear, layer).to_empty(device="cpu").reset_parameters()
                yield from zip(ours.parameters(), layer.parameters(), strict=True)
                layer.to("meta")

    def collate(self, examples: Sequence[Clip], seeds: list[int] | None) -> Any:
        absent, no_language = self.vocabulary.numbers([NA, NO_LANGUAGE])
        filler = Clip(self.examples[0].entry, [no_language] * 2, [absent], ([], []), [0, 0], {})
        clips = examples or [filler]
        prefix = torch.tensor([clip.prefix for clip in clips])
        prompts = [clip.prompt for clip in clips]
        for row, seed in enumerate(seeds or ()):  # each hint is withheld half of the time
            draw = random.Random(f"hints {seed}")
            prompts[row] = draw.choice([prompts[row], [absent]])
            prefix[row, 0] = draw.choice([clips[row].prefix[0], no_language])

        def labels(kind: int) -> Labels:
            targets = [torch.tensor(clip.targets[kind] or [UNKNOWN]) for clip in clips]
            lengths = torch.tensor([len(clip.targets[kind]) for clip in clips])
            weights = torch.tensor([clip.totals[kind] for clip in clips], dtype=torch.float32)
            return Labels(pad_sequence(targets, batch_first=True), lengths, weights)

        inputs = Batch(
            audio=[clip.entry.load() for clip in examples] or [torch.zeros(0)],
            prefix=prefix,
            prompts=[torch.tensor(prompt) for prompt in prompts],
            text=labels(0),
            text_ctc=labels(1),
            augment_seeds=seeds or None,
        )
        return inputs, [clip.entry.text for clip in examples] or [None]

    def summarize(self, sums: dict[str, float]) -> dict[str, float]:
        cer = sums["errors"] / sums["characters"] if sums["characters"] else math.nan
        return dict(loss=sums["loss"], cer=cer, too_short=sums["too_short"])

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        torch.save(state, folder / "model.pt")
        (folder / "tokens.txt").write_text("\n".join([*self.vocabulary.tokens, ""]), "utf-8")
