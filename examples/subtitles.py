"""Turns a long recording and its transcript into word times and SRT subtitles.

    python examples/subtitles.py talk.flac talk.txt --out talk

This writes talk.tsv and talk.srt. A word that the model did not hear clearly is marked, as in
"[word?]". So is one that it cannot spell, such as a number, which gets the time that is left over.
"""

import argparse
import re
import textwrap
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

import fastctc
from clips import RATE, Audio, read_audio

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW = 750  # frames that the model gives at a time: 15 s
CONTEXT = 100  # more frames that it hears on each side
WILDCARD = -1
DOUBTFUL = 0.6  # the score below which a word is marked
LINE = 42  # characters. A subtitle has up to two lines.
PAUSE = 0.8  # seconds, after which a new subtitle begins


class Word(NamedTuple):
    text: str
    start: float
    end: float
    score: float  # the mean probability of its letters, or 0 if it has none

    def marked(self) -> str:
        return f"[{self.text}?]" if self.score < DOUBTFUL else self.text


@torch.no_grad()
def listen(
    model: transformers.PreTrainedModel, processor: transformers.ProcessorMixin, audio: Audio
) -> Tensor:
    """`(1, frames, classes)` logits. Each window starts on a frame and gives exactly WINDOW of
    them, so frame t starts at sample t * hop, and the times cannot drift."""
    hop = model.config.inputs_to_logits_ratio
    pieces = []
    for first in range(0, len(audio) // hop, WINDOW):
        start = max(first - CONTEXT, 0)
        heard = audio[start * hop : (first + WINDOW + CONTEXT) * hop]
        inputs = processor(heard, sampling_rate=RATE, return_tensors="pt").to(DEVICE)
        pieces.append(model(**inputs).logits[:, first - start :][:, :WINDOW])
    return torch.cat(pieces, 1)


def split_words(transcript: str) -> list[str]:
    """Punctuation that stands alone, such as a dash, joins the word beside it."""
    found = re.findall(r"\W*\w\S*(?:\s+[^\w\s]+(?!\S))*", transcript)
    return [" ".join(word.split()) for word in found]


def spell(word: str, classes: dict[str, int]) -> list[int]:
    """Its labels and then the delimiter. wav2vec2 knows only capitals and the apostrophe."""
    decomposed = unicodedata.normalize(
        "NFKD", word.upper().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    plain = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    letters = "|".join(re.findall(r"\w+(?:'\w+)*", plain))
    if any(letter not in classes for letter in letters):
        return [WILDCARD, classes["|"]]
    return [classes[letter] for letter in letters + "|"]


def align(
    logits: Tensor, texts: list[str], classes: dict[str, int], blank: int, frame_seconds: float
) -> Iterator[Word]:
    spellings = [spell(text, classes) for text in texts]
    targets = torch.tensor([[label for spelling in spellings for label in spelling]])
    labels, scores = fastctc.forced_align(
        logits, targets, blank=blank, from_logits=True, wildcard=WILDCARD
    )
    spans = iter(fastctc.merge_tokens(labels[0], scores[0].exp(), blank))
    for text, spelling in zip(texts, spellings, strict=True):
        *letters, _delimiter = (next(spans) for _ in spelling)
        score = sum(letter.score for letter in letters) / len(letters)
        start = frame_seconds * letters[0].start
        end = frame_seconds * letters[-1].end
        yield Word(text, start, end, 0.0 if WILDCARD in spelling else score)


def lines_of(words: list[Word]) -> list[str]:
    text = " ".join(word.marked() for word in words)
    return textwrap.wrap(text, LINE, break_long_words=False, break_on_hyphens=False)


def group(words: list[Word]) -> Iterator[list[Word]]:
    """A subtitle ends with a sentence, at a pause, or when it is full."""
    shown = words[:1]
    for word in words[1:]:
        last = shown[-1]
        is_break = last.text.endswith((".", "?", "!")) or word.start - last.end > PAUSE
        if is_break or len(lines_of([*shown, word])) > 2:
            yield shown
            shown = []
        shown.append(word)
    yield shown


def timestamp(seconds: float) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"


def as_srt(words: list[Word]) -> str:
    blocks = []
    for number, shown in enumerate(group(words), 1):
        times = f"{timestamp(shown[0].start)} --> {timestamp(shown[-1].end)}"
        blocks.append("\n".join([str(number), times, *lines_of(shown)]) + "\n\n")
    return "".join(blocks)


def as_table(words: list[Word]) -> str:
    rows = [f"{word.start:.2f}\t{word.end:.2f}\t{word.score:.2f}\t{word.text}\n" for word in words]
    return "start\tend\tscore\tword\n" + "".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("transcript", type=Path, help="plain text in UTF-8")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--out", default="subtitles", help="the files' name, without a suffix")
    options = parser.parse_args()
    texts = split_words(options.transcript.read_text(encoding="utf-8-sig"))
    if not texts:
        parser.error(f"{options.transcript} has no words")

    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.AutoModelForCTC.from_pretrained(options.model).to(DEVICE)
    classes = processor.tokenizer.get_vocab()
    if not {"A", "|"} <= classes.keys():
        parser.error('--model must spell as wav2vec2 does, in capitals with "|" after each word')
    logits = listen(model, processor, read_audio(options.recording))
    frame_seconds = model.config.inputs_to_logits_ratio / RATE
    words = list(align(logits, texts, classes, model.config.pad_token_id, frame_seconds))

    Path(f"{options.out}.tsv").write_text(as_table(words), encoding="utf-8")
    Path(f"{options.out}.srt").write_text(as_srt(words), encoding="utf-8")
    doubtful = sum(word.score < DOUBTFUL for word in words)
    print(f"{options.out}.srt and {options.out}.tsv have {len(words)} words, {doubtful} doubtful")


if __name__ == "__main__":
    main()
