"""Documents as windows of tokens that fit the model's context."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fastctc.train.errors import UserError
from fastctc.train.files.formats import read_records
from fastctc.train.files.notes import Notes
from fastctc.train.text.chats import shared_start
from fastctc.train.text.documents import NOTHING_TO_SCORE, Document, read_documents

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DOCUMENTS_PER_CALL = 1024  # A tokenizer is much faster on many texts at once.


class Window(NamedTuple):
    tokens: Tensor
    first_target: int  # It is at least 1. The tokens before it are only context.
    weight: float

    @property
    def targets(self) -> int:
        return len(self.tokens) - self.first_target if self.weight else 0

    @property
    def totals(self) -> list[float]:
        return [self.weight * self.targets]

    @property
    def counts(self) -> dict[str, int]:
        return {"targets": self.targets}


class _Tokenized(NamedTuple):
    document: Document
    tokens: list[int]
    prompt_length: int


def read_windows(
    path: Path,
    tokenizer: "PreTrainedTokenizerBase",
    context: int,
    classes: int,
    notes: Notes | None = None,
) -> list[Window]:
    # GPT-2 has one token for all three, which therefore shows nothing.
    unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
    documents = read_documents(read_records(path, plain=True, notes=notes), tokenizer)
    windows: list[Window] = []
    for document, tokens, prompt_length in _tokenize(documents, tokenizer):
        record = document.record
        if max(tokens, default=0) >= classes:
            record.fail(f"token {max(tokens)} is beyond the model's {classes}")
        if len(tokens) <= max(prompt_length, 1):
            record.note(NOTHING_TO_SCORE)
        elif _first_kept(len(tokens), prompt_length, context) > 0:
            record.note(f"have a prompt too long for --context {context}: its start is dropped")
        if not unknown.isdisjoint(tokens):
            record.note("have text outside the vocabulary, which becomes the unknown token")
        packed = torch.tensor(tokens, dtype=torch.int32)
        windows += cut(packed, prompt_length, document.weight, context)
    if not windows:
        raise UserError(f"{path} has no text to learn from")
    return windows


def cut(tokens: Tensor, first_target: int, weight: float, context: int) -> Iterator[Window]:
    """Cuts a document so that every target is scored once.

    Each window starts with the last token of the one before, which it does not score.
    """
    first_kept = _first_kept(len(tokens), first_target, context)
    for start in range(first_kept, len(tokens) - 1, context - 1):
        yield Window(tokens[start : start + context], max(first_target - start, 1), weight)


def _first_kept(length: int, first_target: int, context: int) -> int:
    """A prompt that fills a window loses its start, so that its end stays in sight."""
    if first_target < context:
        return 0
    return min(length - context, first_target - context // 2)


def _tokenize(
    documents: Iterable[Document], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[_Tokenized]:
    def encode(texts: list[str]) -> list[list[int]]:
        return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    start_token = tokenizer.bos_token_id
    end_token = tokenizer.eos_token_id
    remaining = iter(documents)
    while group := list(itertools.islice(remaining, _DOCUMENTS_PER_CALL)):
        # A prompt is tokenised on its own, as it will be for generation.
        prompts = encode([document.prompt for document in group])
        completions = encode([document.completion for document in group])
        for document, prompt, completion in zip(group, prompts, completions, strict=True):
            if document.completion.strip() and not completion:
                document.record.fail("the model's tokenizer makes no tokens of this text")
            if document.is_turn:  # The chat template has written the special tokens.
                yield _Tokenized(document, completion, shared_start(prompt, completion))
                continue
            if start_token is not None and (prompt + completion)[:1] != [start_token]:
                prompt = [start_token, *prompt]
            if end_token is not None and completion and completion[-1] != end_token:
                completion = [*completion, end_token]
            yield _Tokenized(document, prompt + completion, len(prompt))
