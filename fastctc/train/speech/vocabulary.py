"""The speech model's classes: characters or SentencePiece's pieces, in ESPnet's order."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastctc.train.errors import UserError, explaining
from fastctc.train.files.formats import read_text
from fastctc.train.speech.transcripts import NA, NO_LANGUAGE, TRANSCRIBE, Transcript

UNKNOWN = 1  # It follows CTC's blank, which is class 0.
_FIRST_TOKENS = ["<blank>", "<unk>"]
_LAST_TOKENS = ["<sos>", "<eos>", "<sop>"]
_SPACE = "<space>"


class _Characters:
    """Spells a text with a token for each character."""

    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        characters: set[str] = set()
        for transcript in transcripts:
            for text in (transcript.text, transcript.text_ctc, transcript.text_prev):
                characters.update(text or "")
        self.units = [_SPACE, *sorted(characters - {" "})]

    def split(self, text: str) -> list[str]:
        return [_SPACE if character == " " else character for character in text]

    def join(self, tokens: list[str]) -> str:
        """Leaves out the tags."""
        characters = [" " if token == _SPACE else token for token in tokens]
        return "".join(character for character in characters if len(character) == 1)


class _Pieces:
    """Spells a text with a SentencePiece model."""

    def __init__(self, path: Path) -> None:
        import sentencepiece

        with explaining(f"--tokenizer {path} is not a SentencePiece model"):
            self.model = sentencepiece.SentencePieceProcessor(str(path))
        self.units: list[str] = [
            self.model.id_to_piece(number)
            for number in range(len(self.model))
            if not self.model.is_control(number) and not self.model.is_unknown(number)
        ]

    def split(self, text: str) -> list[str]:
        return list(self.model.encode(text, out_type=str))

    def join(self, tokens: list[str]) -> str:
        """Leaves out the tags, but keeps the pieces for single bytes, which look like tags."""
        numbers = []
        for token in tokens:
            number = self.model[token]
            looks_like_tag = token.startswith("<") and token.endswith(">")
            if not looks_like_tag or self.model.is_byte(number):
                numbers.append(number)
        return str(self.model.decode(numbers))


class Vocabulary:
    def __init__(
        self, tokenizer: Path | None, token_list: Path | None, transcripts: Sequence[Transcript]
    ) -> None:
        """Takes the tokens from `token_list` if it exists. Otherwise they cover the transcripts."""
        self.spelling = _Pieces(tokenizer) if tokenizer else _Characters(transcripts)
        if token_list and token_list.exists():
            self.tokens = _read_token_list(token_list, in_pieces=tokenizer is not None)
        else:
            used_tags = {tag for transcript in transcripts for tag in transcript.tags}
            tags = [NA, NO_LANGUAGE, TRANSCRIBE, *sorted(used_tags)]
            tokens = _FIRST_TOKENS + self.spelling.units + tags + _LAST_TOKENS
            self.tokens = list(dict.fromkeys(tokens))
        self.number_of = {token: number for number, token in enumerate(self.tokens)}

    def numbers(self, tokens: Iterable[str]) -> list[int]:
        return [self.number_of.get(token, UNKNOWN) for token in tokens]

    def encode(self, text: str) -> list[int]:
        return self.numbers(self.spelling.split(text))

    def decode(self, numbers: Iterable[int]) -> str:
        """Leaves out blanks, tags, and the classes that a preset has beyond the tokens."""
        known = [number for number in numbers if UNKNOWN < number < len(self.tokens)]
        return self.spelling.join([self.tokens[number] for number in known])

    def read_path(self, path: Iterable[int]) -> str:
        """The text of each frame's best class."""
        without_repeats = (number for number, _ in itertools.groupby(path))
        return self.decode(without_repeats).strip()

    def save(self, path: Path) -> None:
        path.write_text("".join(f"{token}\n" for token in self.tokens), "utf-8")


def _read_token_list(path: Path, in_pieces: bool) -> list[str]:
    """Each line is a token, whatever its characters, since dropping one would shift the others."""
    lines = read_text(path).rstrip(" \t\n").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    if tokens[:2] != _FIRST_TOKENS:
        raise UserError(f"{path} must start with the lines <blank> and <unk>")
    if "" in tokens:
        cause = "an empty line would shift the tokens after it: remove it, or name its token"
        raise UserError(f"{path}:{tokens.index('') + 1}: {cause}")
    lists_characters = _SPACE in tokens
    if lists_characters and in_pieces:
        raise UserError(f"{path} lists characters: leave out --tokenizer")
    if not lists_characters and not in_pieces:
        raise UserError(f"{path} lists pieces: give their model as --tokenizer")
    return tokens
