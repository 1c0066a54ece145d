"""The `speech` task: OWSM-CTC on a manifest of clips."""

import argparse
import dataclasses
import itertools
import math
import random
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastctc.train.manifest import Clip, Entry, as_clip, read_entries
from fastctc.train.owsm import PRESETS, Batch, Config, Labels, OwsmCTC
from fastctc.train.task import Recipe, Task, UserError, digest, weights_on_meta
from fastctc.train.vocabulary import NA, NO_LANGUAGE, UNKNOWN, Vocabulary, load_pieces

_STATISTICS_CLIPS = 256


@dataclasses.dataclass
class SpeechBatch(Batch):
    transcripts: Sequence[str | None] = ()


class Recognizer(OwsmCTC):
    """Reports as the loop expects, and in evaluation counts the errors of greedy decoding."""

    def __init__(self, config: Config, ops: str, vocabulary: Vocabulary) -> None:
        super().__init__(config, ops)
        self.vocabulary = vocabulary

    def forward(  # type: ignore[override]
        self, batch: SpeechBatch, normalizers: Sequence[float]
    ) -> dict[str, Tensor]:
        losses, paths = super().forward(batch, normalizers, decode=not self.training)
        layers = (*self.config.conditioned, self.config.layers)
        heads = zip(layers, losses.detach(), strict=True)
        results = {"loss": losses.mean()} | {f"loss_layer{n}": loss for n, loss in heads}
        if not self.training:
            heard = [self.vocabulary.decode(n for n, _ in itertools.groupby(p)) for p in paths]
            pairs = [(a, b) for a, b in zip(heard, batch.transcripts, strict=True) if b is not None]
            errors = sum(Levenshtein.distance(a.strip(), b) for a, b in pairs)
            counts = torch.tensor([errors, sum(len(b) for _, b in pairs)], device=losses.device)
            results |= dict(errors=counts[0], characters=counts[1])
        return results


def _vocabulary(options: argparse.Namespace, entries: list[Entry]) -> Vocabulary:
    pieces = load_pieces(options.tokenizer) if options.tokenizer else None
    listed = options.init and options.init.with_name("tokens.txt")
    if listed and listed.exists():
        return Vocabulary.read(listed, pieces)
    texts = (text for entry in entries for text in entry.texts)
    return Vocabulary.covering(texts, (tag for entry in entries for tag in entry.tags), pieces)


def _initialize(model: OwsmCTC, path: Path, preset: str) -> dict[str, Tensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        state = dict(state.get("model", state))  # ESPnet's checkpoint.pth holds more
    except Exception as error:  # unpickling raises all kinds
        raise UserError(f"cannot read --init {path} as a state dict: {error}") from None
    try:
        with warnings.catch_warnings():  # on the meta device, this checks the shapes
            warnings.filterwarnings("ignore", ".* to a meta parameter")
            model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:300]
        raise UserError(f"--init {path} does not fit the {preset} model: {cause}") from None
    return state if model.embed.weight.is_meta else {}


def _notes(path: Path, clips: Sequence[Clip]) -> list[str]:
    def where(faulty: list[Clip], fault: str) -> list[str]:
        lines = ", ".join(str(clip.entry.record.line) for clip in faulty[:10])
        lines = f"line{'s' * (len(faulty) > 1)} {lines}{', ...' * (len(faulty) > 10)}"
        return [f"{path}: {len(faulty)} of {len(clips)} clips {fault} ({lines})"] * bool(faulty)

    short = [clip for clip in clips if clip.too_short]
    strange = [c for c in clips if any(UNKNOWN in t for t in (c.prefix, *c.targets))]
    longer = [clip for clip in clips if clip.entry.outlasts_duration]
    notes = where(short, "are too short for their transcript, which adds nothing to the loss")
    notes += where(longer, 'outlast their "duration" and are used whole: "offset": 0 cuts them')
    return notes + where(strange, "have text outside the vocabulary, which becomes <unk>")


class Speech(Task):
    recipe = Recipe((0, 0.25, 1), decays=True, betas=(0.9, 0.98), eps=1e-6, loss_scale=2.0**6)
    product = "model"

    def __init__(self, options: argparse.Namespace, shards: int = 0) -> None:
        entries = read_entries(options.manifest)
        held_out = read_entries(options.eval) if options.eval else []
        self.vocabulary = vocabulary = _vocabulary(options, entries)
        config = PRESETS[options.preset]
        config = dataclasses.replace(
            config,
            classes=max(config.classes, len(vocabulary.tokens)),
            dropout=config.dropout if options.dropout is None else options.dropout,
        )
        self.examples: Sequence[Clip] = [as_clip(entry, vocabulary, config) for entry in entries]
        self.held_out: Sequence[Clip] = [as_clip(entry, vocabulary, config) for entry in held_out]

        torch.manual_seed(options.seed)
        with weights_on_meta() if shards else nullcontext():
            model = Recognizer(config, options.ops, vocabulary)
        self.seed, self.config, self.initial = options.seed, config, {}
        if options.init:
            self.initial = _initialize(model, options.init, options.preset)
        else:
            sample = entries[:: math.ceil(len(entries) / _STATISTICS_CLIPS)]
            model.normalize.fit(model.log_mel(entry.load()) for entry in sample)
        self.model: nn.Module = model
        self.blocks: list[nn.Module] = [*model.prompt_encoder.encoders, *model.encoder.encoders]

        size = f"{sum(p.numel() for p in model.parameters()):,} parameters"
        self.notes = [f"{options.manifest}: {len(entries):,} clips; {options.preset}: {size}"]
        self.notes += _notes(options.manifest, self.examples) + _notes(options.eval, self.held_out)
        clips = ((c.entry.samples, c.prefix, c.prompt, c.targets) for c in self.examples)
        starts = (entry.start for entry in entries if entry.start)
        self.data = digest(itertools.chain(vocabulary.tokens, clips, starts))
        self.once_misread = any(
            e.record.has("offset") or e.path.suffix.lower() == ".mp3" for e in entries
        )

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The layers draw in the order in which they are made, as in a model that is whole."""
        if self.initial:
            yield from ((p, self.initial.pop(name)) for name, p in self.model.named_parameters())
            return
        with weights_on_meta():
            twin = OwsmCTC(self.config)
        torch.manual_seed(self.seed)
        for ours, layer in zip(self.model.modules(), twin.modules(), strict=True):
            if hasattr(layer, "reset_parameters"):
                cast(nn.Linear, layer).to_empty(device="cpu").reset_parameters()
                yield from zip(ours.parameters(), layer.parameters(), strict=True)
                layer.to("meta")

    def collate(self, examples: Sequence[Clip], seeds: list[int] | None) -> SpeechBatch:
        absent, no_language = self.vocabulary.numbers([NA, NO_LANGUAGE])
        filler = Clip(self.examples[0].entry, [no_language] * 2, [absent], ([], []), False)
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
            return Labels(pad_sequence(targets, batch_first=True), lengths, (lengths > 0).float())

        return SpeechBatch(
            audio=[clip.entry.load() for clip in examples] or [torch.zeros(0)],
            prefix=prefix,
            prompts=[torch.tensor(prompt) for prompt in prompts],
            text=labels(0),
            text_ctc=labels(1),
            augment_seeds=seeds or None,
            transcripts=[clip.entry.text for clip in examples] or [None],
        )

    def summarize(self, sums: dict[str, float]) -> dict[str, float]:
        cer = sums["errors"] / sums["characters"] if sums["characters"] else math.nan
        return dict(loss=sums["loss"], cer=cer, too_short=sums["too_short"])

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        torch.save(state, folder / "model.pt")
        self.vocabulary.write(folder / "tokens.txt")
