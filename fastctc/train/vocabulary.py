"""The speech model's classes: characters or SentencePiece's pieces, in ESPnet's order."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastctc.train.task import UserError

BLANK, UNKNOWN = 0, 1
NA, NO_LANGUAGE, TRANSCRIBE, SPACE = "<na>", "<nolang>", "<asr>", "<space>"


def load_pieces(path: Path) -> Any:
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"--tokenizer {path} is not a SentencePiece model: {error}") from None


class Vocabulary:
    """`pieces` is a SentencePiece processor, or None for characters."""

    def __init__(self, tokens: list[str], pieces: Any) -> None:
        self.tokens, self.pieces = tokens, pieces
        self.ids = {token: number for number, token in enumerate(tokens)}

    @classmethod
    def covering(cls, texts: Iterable[str], tags: Iterable[str], pieces: Any) -> "Vocabulary":
        if pieces is None:
            units = [SPACE, *sorted({character for text in texts for character in text} - {" "})]
        else:
            usual = (i for i in range(len(pieces)) if not pieces.is_control(i))
            units = [pieces.id_to_piece(i) for i in usual if not pieces.is_unknown(i)]
        tokens = ["<blank>", "<unk>", *units, NA, NO_LANGUAGE, TRANSCRIBE, *sorted(set(tags))]
        return cls(list(dict.fromkeys([*tokens, "<sos>", "<eos>", "<sop>"])), pieces)

    @classmethod
    def read(cls, path: Path, pieces: Any) -> "Vocabulary":
        """A token on each line, whatever its characters: dropping one would shift the others."""
        try:
            tokens = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot read {path}: {error}") from None
        if tokens[:2] != ["<blank>", "<unk>"]:
            raise UserError(f"{path} must start with the lines <blank> and <unk>")
        if (SPACE in tokens) == (pieces is not None):
            fix = "characters: leave out" if SPACE in tokens else "pieces: give their model as"
            raise UserError(f"{path} lists {fix} --tokenizer")
        return cls(tokens, pieces)

    def write(self, path: Path) -> None:
        path.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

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
        known = map(self.pieces.piece_to_id, tokens)
        kept = [
            i
            for i, token in zip(known, tokens, strict=True)
            if self.pieces.is_byte(i) or (token[0], token[-1]) != ("<", ">")
        ]
        return str(self.pieces.decode(kept))
