"""A manifest's entries as clips with their tokens, and as batches."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from fastctc.train.owsm import Batch, Config, Labels
from fastctc.train.speech.manifest import Entry
from fastctc.train.speech.transcripts import NA, NO_LANGUAGE
from fastctc.train.speech.vocabulary import UNKNOWN, Vocabulary
from fastctc.train.task import Data, digest

_TEXT = 0  # These are the places of the two texts in a clip's targets and totals.
_TEXT_CTC = 1


class Clip(NamedTuple):
    entry: Entry
    prefix: list[int]  # The language and the task.
    prompt: list[int]
    targets: tuple[list[int], ...]  # A target is empty if the clip does not count for its heads.
    totals: list[float]
    counts: dict[str, int]


class SpeechBatch(NamedTuple):
    inputs: Batch
    texts: list[str | None]  # An evaluation compares what it decodes with these.


class SpeechData(Data[Clip, SpeechBatch]):
    def __init__(
        self, entries: list[Entry], held_out: list[Entry], vocabulary: Vocabulary, config: Config
    ) -> None:
        self.vocabulary = vocabulary
        self.examples = [_as_clip(entry, vocabulary, config) for entry in entries]
        self.held_out = [_as_clip(entry, vocabulary, config) for entry in held_out]

    def collate(self, examples: Sequence[Clip], seeds: list[int] | None) -> SpeechBatch:
        if not examples:
            return self._empty_batch()
        clips = examples
        if seeds:
            clips = list(map(self._with_fewer_hints, examples, seeds))
        inputs = Batch(
            audio=[clip.entry.load() for clip in clips],
            prefix=torch.tensor([clip.prefix for clip in clips]),
            prompts=[torch.tensor(clip.prompt) for clip in clips],
            text=_labels(clips, _TEXT),
            text_ctc=_labels(clips, _TEXT_CTC),
            augment_seeds=seeds,
        )
        return SpeechBatch(inputs, [clip.entry.transcript.text for clip in clips])

    def _empty_batch(self) -> SpeechBatch:
        """One clip without sound, text or weight."""
        inputs = Batch(
            audio=[torch.zeros(0)],
            prefix=torch.tensor([self.vocabulary.numbers([NO_LANGUAGE, NO_LANGUAGE])]),
            prompts=[torch.tensor(self.vocabulary.numbers([NA]))],
            text=Labels.absent(),
            text_ctc=Labels.absent(),
        )
        return SpeechBatch(inputs, [None])

    def _with_fewer_hints(self, clip: Clip, seed: int) -> Clip:
        """Withholds the prompt half of the time, and the language half of the time."""
        no_prompt, no_language = self.vocabulary.numbers([NA, NO_LANGUAGE])
        language, task = clip.prefix
        draw = random.Random(f"hints {seed}")
        prompt = draw.choice([clip.prompt, [no_prompt]])
        language = draw.choice([language, no_language])
        return clip._replace(prefix=[language, task], prompt=prompt)

    def digest(self) -> str:
        return digest(self._digested_parts())

    def _digested_parts(self) -> Iterator[object]:
        """A field adds nothing where it has its default, so a new field leaves old digests true."""
        yield from self.vocabulary.tokens
        for clip in self.examples:
            yield clip.entry.segment.samples, clip.prefix, clip.prompt, clip.targets
        entries = [clip.entry for clip in self.examples]
        for entry in entries:
            if entry.segment.start:
                yield entry.segment.start
        for number, entry in enumerate(entries):
            if entry.transcript.weight != 1:
                yield number, entry.transcript.weight
        for number, entry in enumerate(entries):
            if entry.record.has("channel_selector"):
                yield number, entry.segment.channels


def _as_clip(entry: Entry, vocabulary: Vocabulary, config: Config) -> Clip:
    transcript = entry.transcript
    prefix = vocabulary.numbers(transcript.tags)
    prompt = vocabulary.encode(transcript.text_prev or "") or vocabulary.numbers([NA])
    frames = config.frames(entry.segment.samples)

    targets = []
    is_too_short = False
    for text in (transcript.text, transcript.text_ctc):
        # As in OWSM-CTC, a target starts with the two tags that the model is also given.
        target = [] if text is None else prefix + vocabulary.encode(text)
        if _frames_needed(target) > frames:
            is_too_short = True
            target = []
        targets.append(target)

    if is_too_short:
        entry.record.note("are too short for their transcript, which adds nothing to the loss")
    if any(UNKNOWN in tokens for tokens in (prefix, prompt, *targets)):
        entry.record.note("have text outside the vocabulary, which becomes <unk>")
    totals = [transcript.weight if target else 0.0 for target in targets]
    return Clip(entry, prefix, prompt, tuple(targets), totals, {"too_short": int(is_too_short)})


def _frames_needed(target: list[int]) -> int:
    """Each label takes a frame, and a repeated label needs a blank before it."""
    repeats = sum(before == after for before, after in itertools.pairwise(target))
    return len(target) + repeats


def _labels(clips: Sequence[Clip], which: int) -> Labels:
    targets = [clip.targets[which] for clip in clips]
    rows = [torch.tensor(target or [UNKNOWN]) for target in targets]
    return Labels(
        tokens=pad_sequence(rows, batch_first=True),
        lengths=torch.tensor([len(target) for target in targets]),
        weight=torch.tensor([clip.totals[which] for clip in clips], dtype=torch.float32),
    )
