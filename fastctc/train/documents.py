"""Text files as windows of tokens."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc.train.records import Record, as_json, read_lines
from fastctc.train.task import UserError


class Document(NamedTuple):
    record: Record
    prompt: str
    completion: str
    weight: float


class Window(NamedTuple):
    tokens: Tensor
    first_target: int  # at least 1; the tokens before it are context only
    weight: float

    @property
    def counts(self) -> dict[str, int]:
        return {"targets": len(self.tokens) - self.first_target if self.weight else 0}

    @property
    def totals(self) -> tuple[float]:
        return (self.weight * self.counts["targets"],)


def _document(record: Record) -> Document:
    weight = record.fields["weight"] if record.has("weight") else 1
    if type(weight) not in (int, float) or not 0 <= weight <= sys.float_info.max:
        record.fail(f'"weight" must be a finite number of at least 0, not {json.dumps(weight)}')
    if not (record.has("prompt") or record.has("completion")):
        return Document(record, "", record.text("text"), float(weight))
    if record.has("text"):
        record.fail('a line has "text", or "prompt" and "completion", but not both')
    return Document(record, record.text("prompt"), record.text("completion"), float(weight))


def read_documents(path: Path) -> Iterator[Document]:
    lines = read_lines(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"', lines[0][1]):
        return map(_document, as_json(path, lines))
    return (_document(Record(path, number, {"text": line})) for number, line in lines)


def cut(tokens: Tensor, first_target: int, weight: float, context: int) -> Iterator[Window]:
    """Each window starts with the last token of the one before, which it does not score. So every
    target is scored once."""
    start = 0
    if first_target >= context:  # keep the end of a long prompt in sight
        start = min(len(tokens) - context, first_target - context // 2)
    for begin in range(start, len(tokens) - 1, context - 1):
        yield Window(tokens[begin : begin + context], max(first_target - begin, 1), weight)


def read_windows(path: Path, tokenizer: Any, context: int, classes: int) -> list[Window]:
    def encode(texts: list[str]) -> Any:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    bos, eos = ([] if i is None else [i] for i in (tokenizer.bos_token_id, tokenizer.eos_token_id))
    documents = read_documents(path)
    windows: list[Window] = []
    while group := list(itertools.islice(documents, 1024)):
        # Apart, as a prompt is tokenised for generation.
        parts = encode([d.prompt for d in group]), encode([d.completion for d in group])
        for document, prompt, completion in zip(group, *parts, strict=True):
            if document.completion.strip() and not completion:
                document.record.fail("the model's tokenizer makes no tokens of this text")
            # Chat templates write these two themselves.
            prompt = prompt if (prompt + completion)[:1] == bos else bos + prompt
            completion = (
                completion if completion[-1:] == eos or not completion else completion + eos
            )
            tokens = prompt + completion
            if max(tokens, default=0) >= classes:
                document.record.fail(f"token {max(tokens)} is beyond the model's {classes}")
            ids = torch.tensor(tokens, dtype=torch.int32)
            windows += cut(ids, len(prompt), document.weight, context)
    if not windows:
        raise UserError(f"{path} has no text to learn from")
    return windows
