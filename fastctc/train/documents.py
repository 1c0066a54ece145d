"""Text files as windows of tokens."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc.train.records import Record, read_records
from fastctc.train.task import UserError, explaining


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


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common start."""
    return [*map(operator.eq, a, b), False].index(False)


def _turns(record: Record, tokenizer: Any, weight: float) -> Iterator[Document]:
    """A document for each of the assistant's turns. Many templates write a turn differently once
    it is in the past, so one text cannot show every turn as the model will be asked for it."""

    def render(count: int, asking: bool) -> str:
        tools = record.fields.get("tools")
        with explaining(f"{record}: cannot apply the tokenizer's chat template"):
            text = tokenizer.apply_chat_template(
                messages[:count], tools=tools, tokenize=False, add_generation_prompt=asking
            )
        return record.text("messages", text)

    messages = record.fields["messages"]
    if not isinstance(messages, list) or not all(
        isinstance(m, dict) and (isinstance(m.get("content"), str | list) or "tool_calls" in m)
        for m in messages
    ):
        record.fail('"messages" must be a list of objects, each with a "role" and a "content"')
    if "assistant" not in (roles := [message.get("role") for message in messages]):
        record.fail(f'no message has the role "assistant", which is the one learnt: {roles}')
    for i in (i for i, role in enumerate(roles) if role == "assistant"):
        prompt, whole = render(i, True), render(i + 1, False)
        # They may part within the request for a turn, which can open a block of reasoning.
        if _shared(prompt, whole) < _shared(prompt, render(i, False)):
            record.fail(f"the chat template rewrites what comes before message {i + 1}")
        own = Record(record.path, record.line, messages[i]).number("weight", 1)
        yield Document(record, prompt, whole, weight * own, True)


def read_documents(records: Iterable[Record], tokenizer: Any) -> Iterator[Document]:
    for record in records:
        weight = record.number("weight", 1)
        if record.has("messages") and not (record.has("text") or record.has("completion")):
            yield from _turns(record, tokenizer, weight)
        elif not (record.has("prompt") or record.has("completion")):
            if not record.is_row or record.has("text") or "completion" not in record.fields:
                yield Document(record, "", record.text("text"), weight)
        elif record.has("text"):
            record.fail('a line has "text", or "prompt" and "completion", but not both')
        else:
            yield Document(record, record.text("prompt"), record.text("completion"), weight)


def cut(tokens: Tensor, first_target: int, weight: float, context: int) -> Iterator[Window]:
    """Each window starts with the last token of the one before, which it does not score. So every
    target is scored once."""
    start = 0
    if first_target >= context:  # keep the end of a long prompt in sight
        start = min(len(tokens) - context, first_target - context // 2)
    for begin in range(start, len(tokens) - 1, context - 1):
        part, first = tokens[begin : begin + context], max(first_target - begin, 1)
        targets = len(part) - first if weight else 0
        yield Window(part, first, weight, [weight * targets], {"targets": targets})


def read_windows(path: Path, tokenizer: Any, context: int, classes: int) -> list[Window]:
    def encode(texts: list[str]) -> Any:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    bos, eos = ([] if i is None else [i] for i in (tokenizer.bos_token_id, tokenizer.eos_token_id))
    documents = read_documents(read_records(path, plain=True), tokenizer)
    windows: list[Window] = []
    while group := list(itertools.islice(documents, 1024)):
        # Apart, as a prompt is tokenised for generation.
        parts = encode([d.prompt for d in group]), encode([d.completion for d in group])
        for document, prompt, completion in zip(group, *parts, strict=True):
            if document.completion.strip() and not completion:
                document.record.fail("the model's tokenizer makes no tokens of this text")
            if document.is_turn:  # the template has written the special tokens
                tokens, prompt = completion, prompt[: _shared(prompt, completion)]
            else:
                prompt = prompt if (prompt + completion)[:1] == bos else bos + prompt
                tokens = prompt + completion + eos * (completion[-1:] not in (eos, []))
            if max(tokens, default=0) >= classes:
                document.record.fail(f"token {max(tokens)} is beyond the model's {classes}")
            ids = torch.tensor(tokens, dtype=torch.int32)
            windows += cut(ids, len(prompt), document.weight, context)
    if not windows:
        raise UserError(f"{path} has no text to learn from")
    return windows
