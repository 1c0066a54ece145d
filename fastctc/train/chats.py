"""A chat's messages as the texts of the assistant's turns."""

import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastctc.train.record import Record
from fastctc.train.records import with_plain_names
from fastctc.train.task import explaining

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Turn(NamedTuple):
    prompt: str
    whole: str  # with the prompt
    weight: float


def shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common start."""
    return [*map(operator.eq, a, b), False].index(False)


def _read_message(record: Record, value: object) -> Record:
    rule = '"messages" must be a list of objects, each with a "role" and a "content"'
    if not isinstance(value, dict):
        record.fail(rule)
    fields = value | with_plain_names(value)  # a template may ask for either spelling
    if not isinstance(fields.get("content"), str | list) and "tool_calls" not in fields:
        record.fail(rule)
    role = str(fields.get("role")).strip().lower()
    if role in _ROLES:
        fields["role"] = role
    else:
        record.note(f"have a role that is none of {', '.join(_ROLES)}, and so is not learnt")
    if fields != value:
        record.notes.needs_reading(3)
    return Record(record.path, record.line, fields, record.notes, {"role", "content"})


def _read_messages(record: Record) -> list[Record]:
    listed = record.get("messages")
    values = listed if isinstance(listed, list) else [None]
    messages = [_read_message(record, value) for value in values]
    if record.fields.get("system"):
        system = record.string("system")
        own = [m.get("content") for m in messages if m.get("role") == "system"]
        if own and system not in own:
            record.fail('"system" differs from the system message in "messages": remove one')
        if not own:
            record.notes.needs_reading(3)
            messages.insert(0, _read_message(record, dict(role="system", content=system)))
    return messages


def _note_what_is_left_out(record: Record, messages: list[Record], text: str) -> None:
    """`text` is what the template wrote for the messages."""
    for message in messages:
        content = message.get("content")
        # Templates may escape a tool's result, and cut the assistant's reasoning.
        if not isinstance(content, str) or message.get("role") in ("tool", "assistant"):
            continue
        if record.text("messages", content).strip() not in text:
            record.note("have a message that the chat template leaves out or changes")


def read_turns(record: Record, tokenizer: "PreTrainedTokenizerBase") -> Iterator[Turn]:
    """Many templates write a turn differently once it is in the past, so one text cannot show
    every turn as the model will be asked for it."""
    messages = _read_messages(record)

    def render(count: int, asking: bool) -> str:
        with explaining(f"{record}: cannot apply the tokenizer's chat template"):
            text = tokenizer.apply_chat_template(
                [message.fields for message in messages[:count]],
                tools=record.fields.get("tools"),
                tokenize=False,
                add_generation_prompt=asking,
            )
        return record.text("messages", text)

    roles = [message.get("role") for message in messages]
    turns = [number for number, role in enumerate(roles) if role == "assistant"]
    if not turns:
        record.fail(f'no message has the role "assistant", which is the one learnt: {roles}')
    for number in turns:
        prompt = render(number, True)
        whole = render(number + 1, False)
        # They may part within the request for a turn, which can open a block of reasoning.
        if shared_start(prompt, whole) < shared_start(prompt, render(number, False)):
            record.fail(f"the chat template rewrites what comes before message {number + 1}")
        yield Turn(prompt, whole, messages[number].weight())

    _note_what_is_left_out(record, messages[: turns[-1]], whole)
    if turns[-1] + 1 < len(messages):
        record.note("have messages after the assistant's last turn, which are not learnt")
    template = str(tokenizer.chat_template)
    if "tools" in template:
        record.used.add("tools")
    for message in messages:
        for name in message.fields.keys() - message.used:
            is_used = name in template or name.strip().lower() in message.used
            if not is_used and message.fields[name] not in (None, ""):
                record.notes.unused.add(f"messages.{name}")
