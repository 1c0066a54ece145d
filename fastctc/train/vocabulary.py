"""The speech model's classes: characters or SentencePiece's pieces, in ESPnet's order."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fastctc.train.records import read_text
from fastctc.train.task import UserError, explaining

BLANK, UNKNOWN = 0, 1
NA, NO_LANGUAGE, TRANSCRIBE, SPACE = "<na>", "<nolang>", "<asr>", "<space>"


def _read(path: Path, in_pieces: bool) -> list[str]:
    """A token on each line, whatever its characters: dropping one would shift the others."""
    tokens = [line.strip(" \t") for line in read_text(path).rstrip(" \t\n").split("\n")]
    if tokens[:2] != ["<blank>", "<unk>"]:
        raise UserError(f"{path} must start with the lines <blank> and <unk>")
    if "" in tokens:
        cause = "an empty line would shift the tokens after it: remove it, or name its token"
        raise UserError(f"{path}:{tokens.index('') + 1}: {cause}")
    if (SPACE in tokens) == in_pieces:
        fix = "characters: leave out" if in_pieces else "pieces: give their model as"
        raise UserError(f"{path} lists {fix} --tokenizer")
    return tokens


class Vocabulary:
    def __init__(self, tokenizer: Path | None, listed: Path | None, entries: Sequence[Any]) -> None:
        """The tokens are those `listed` if that file exists, and otherwise cover the entries."""
        self.pieces: Any = None
        if tokenizer:
            import sentencepiece

            with explaining(f"--tokenizer {tokenizer} is not a SentencePiece model"):
                self.pieces = model = sentencepiece.SentencePieceProcessor(str(tokenizer))
            usual = (i for i in range(len(model)) if not model.is_control(i))
            units = [model.id_to_piece(i) for i in usual if not model.is_unknown(i)]
        else:
            texts = (text or "" for e in entries for text in (e.text, e.text_ctc, e.text_prev))
            units = [SPACE, *sorted({character for text in texts for character in text} - {" "})]
        tags = sorted({tag for entry in entries for tag in entry.tags})
        own = ["<blank>", "<unk>", *units, NA, NO_LANGUAGE, TRANSCRIBE, *tags]
        self.tokens = list(dict.fromkeys([*own, "<sos>", "<eos>", "<sop>"]))
        if listed and listed.exists():
            self.tokens = _read(listed, bool(tokenizer))
        self.ids = {token: number for number, token in enumerate(self.tokens)}

    def numbers(self, tokens: Iterable[str]) -> list[int]:
        return [self.ids.get(token, UNKNOWN) for token in tokens]

    def encode(self, text: str) -> list[int]:
        if self.pieces is None:
            return self.numbers(SPACE if character == " " else character for character in text)
        return self.numbers(self.pieces.encode(text, out_type=str))

    def decode(self, numbers: Iterable[int]) -> str:
        """Without the tags, and the classes that a preset has beyond the tokens."""
        tokens = [self.tokens[n] for n in numbers if UNKNOWN < n < len(self.tokens)]
        if self.pieces is None:
            return "".join(" " if t == SPACE else t for t in tokens if t == SPACE or len(t) == 1)
        pieces = self.pieces
        kept = [t for t in tokens if pieces.is_byte(pieces[t]) or (t[0], t[-1]) != ("<", ">")]
        return str(pieces.decode([pieces[token] for token in kept]))
