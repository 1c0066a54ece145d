"""Text files as windows of tokens."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fastctc.train.chats import read_turns, shared_start
from fastctc.train.notes import Notes
from fastctc.train.record import Record
from fastctc.train.records import read_records
from fastctc.train.task import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NOTHING_TO_SCORE = "have an empty text or completion, which scores nothing"


class Document(NamedTuple):
    record: Record
    prompt: str
    completion: str
    weight: float
    is_turn: bool = False  # of a chat: `completion` then repeats the prompt


class Window(NamedTuple):
    tokens: Tensor
    first_target: int  # at least 1; the tokens before it are context only
    weight: float
    totals: list[float]
    counts: dict[str, int]


def _is_chat(record: Record) -> bool:
    """Many data sets have a chat twice: as its messages, and written out. The latter is used."""
    if not record.has("messages"):
        return False
    if not record.fields.get("text") and not record.fields.get("completion"):
        if record.has("text") or record.has("completion"):
            record.notes.needs_reading(3)
        return True
    written = "".join(str(record.fields.get(name)) for name in ("text", "prompt", "completion"))
    messages = record.fields["messages"]
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, str) and content.strip() not in written:
            other = "text" if record.fields.get("text") else "completion"
            record.fail(f'"messages" and "{other}" hold different texts: remove one of them')
    return False


def _read_pair(record: Record, weight: float) -> Document:
    if record.has("text"):
        record.fail('a line has "text", or "prompt" and "completion", but not both')
    prompt = record.text("prompt")
    for name in ("system", "instruction"):
        if record.fields.get(name) and record.text(name).strip() not in prompt:
            fix = 'write it into "prompt", use "messages", or remove it'
            record.fail(f'"{name}" has no place beside a prompt: {fix}')
    return Document(record, prompt, record.text("completion"), weight)


def read_documents(
    records: Iterable[Record], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[Document]:
    for record in records:
        weight = record.weight()
        if _is_chat(record):
            for turn in read_turns(record, tokenizer):
                yield Document(record, turn.prompt, turn.whole, weight * turn.weight, True)
        elif record.has("prompt") or record.has("completion"):
            yield _read_pair(record, weight)
        elif record.has("text") or record.fields.get("completion") != "":
            yield Document(record, "", record.text("text"), weight)
        else:
            record.note(_NOTHING_TO_SCORE)
        record.note_unused()


def _first_kept(length: int, first_target: int, context: int) -> int:
    """A prompt that fills a window loses its start, so that its end stays in sight."""
    if first_target < context:
        return 0
    return min(length - context, first_target - context // 2)


def cut(tokens: Tensor, first_target: int, weight: float, context: int) -> Iterator[Window]:
    """Each window starts with the last token of the one before, which it does not score. So every
    target is scored once."""
    start = _first_kept(len(tokens), first_target, context)
    for begin in range(start, len(tokens) - 1, context - 1):
        part = tokens[begin : begin + context]
        first = max(first_target - begin, 1)
        targets = len(part) - first if weight else 0
        yield Window(part, first, weight, [weight * targets], {"targets": targets})


def read_windows(
    path: Path,
    tokenizer: "PreTrainedTokenizerBase",
    context: int,
    classes: int,
    notes: Notes | None = None,
) -> list[Window]:
    def encode(texts: list[str]) -> list[list[int]]:
        return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    bos, eos = ([] if i is None else [i] for i in (tokenizer.bos_token_id, tokenizer.eos_token_id))
    unknown = {tokenizer.unk_token_id} - {*bos, *eos}  # GPT-2 has one token for all three
    documents = read_documents(read_records(path, plain=True, notes=notes), tokenizer)
    windows: list[Window] = []
    while group := list(itertools.islice(documents, 1024)):
        # Apart, as a prompt is tokenised for generation.
        prompts = encode([document.prompt for document in group])
        completions = encode([document.completion for document in group])
        for document, prompt, completion in zip(group, prompts, completions, strict=True):
            record = document.record
            if document.completion.strip() and not completion:
                record.fail("the model's tokenizer makes no tokens of this text")
            if document.is_turn:  # the template has written the special tokens
                tokens = completion
                prompt = prompt[: shared_start(prompt, completion)]
            else:
                prompt = prompt if (prompt + completion)[:1] == bos else bos + prompt
                tokens = prompt + completion + eos * (completion[-1:] not in (eos, []))
            if max(tokens, default=0) >= classes:
                record.fail(f"token {max(tokens)} is beyond the model's {classes}")
            if len(tokens) <= max(len(prompt), 1):
                record.note(_NOTHING_TO_SCORE)
            elif _first_kept(len(tokens), len(prompt), context):
                record.note(f"have a prompt too long for --context {context}: its start is dropped")
            if not unknown.isdisjoint(tokens):
                record.note("have text outside the vocabulary, which becomes the unknown token")
            ids = torch.tensor(tokens, dtype=torch.int32)
            windows += cut(ids, len(prompt), document.weight, context)
    if not windows:
        raise UserError(f"{path} has no text to learn from")
    return windows
