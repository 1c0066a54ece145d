"""A chat's messages as the texts of the assistant's turns."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastctc.train.errors import explaining
from fastctc.train.files.formats import with_plain_names
from fastctc.train.files.record import Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RULE = '"messages" must be a list of objects, each with a "role" and a "content"'


class Turn(NamedTuple):
    prompt: str  # The conversation so far, and the template's request for the assistant's turn.
    whole: str  # The conversation up to the end of that turn.
    weight: float


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that both sequences have."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def read_turns(record: Record, tokenizer: "PreTrainedTokenizerBase") -> Iterator[Turn]:
    """Writes the conversation out once for each of the assistant's turns.

    Many templates write a turn differently once it is in the past, so one text cannot show every
    turn as the model will be asked for it.
    """
    messages = read_messages(record)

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
        prompt = render(number, asking=True)
        whole = render(number + 1, asking=False)
        history = render(number, asking=False)
        # The two may differ within the request for the turn, which can open a block of reasoning.
        if shared_start(prompt, whole) < shared_start(prompt, history):
            record.fail(f"the chat template rewrites what comes before message {number + 1}")
        yield Turn(prompt, whole, messages[number].weight())

    _note_what_is_left_out(record, messages[: turns[-1]], whole)
    if turns[-1] + 1 < len(messages):
        record.note("have messages after the assistant's last turn, which are not learnt")
    _note_unused_fields(record, messages, str(tokenizer.chat_template))


def read_messages(record: Record) -> list[Record]:
    """The line's messages, preceded by its "system" field unless they have that already."""
    values = record.get("messages")
    if not isinstance(values, list):
        record.fail(_RULE)
    messages = [_read_message(record, value) for value in values]
    if not record.fields.get("system"):
        return messages

    system = record.string("system")
    listed = [message.get("content") for message in messages if message.get("role") == "system"]
    if not listed:
        messages.insert(0, _read_message(record, {"role": "system", "content": system}))
    elif system not in listed:
        record.fail('"system" differs from the system message in "messages": remove one')
    return messages


def _read_message(record: Record, value: object) -> Record:
    if not isinstance(value, dict):
        record.fail(_RULE)
    fields = value | with_plain_names(value)  # A template may ask for either spelling.
    if not isinstance(fields.get("content"), str | list) and "tool_calls" not in fields:
        record.fail(_RULE)
    role = str(fields.get("role")).strip().lower()
    if role in _ROLES:
        fields["role"] = role
    else:
        record.note(f"have a role that is none of {', '.join(_ROLES)}, and so is not learnt")
    return Record(record.path, record.line, fields, record.notes, used={"role", "content"})


def _note_what_is_left_out(record: Record, messages: list[Record], text: str) -> None:
    """`text` is what the template wrote for the messages."""
    for message in messages:
        content = message.get("content")
        # Templates may escape a tool's result, and cut the assistant's reasoning.
        if not isinstance(content, str) or message.get("role") in ("tool", "assistant"):
            continue
        if record.text("messages", content).strip() not in text:
            record.note("have a message that the chat template leaves out or changes")


def _note_unused_fields(record: Record, messages: list[Record], template: str) -> None:
    """A field counts as used if the template mentions it."""
    if "tools" in template:
        record.used.add("tools")
    for message in messages:
        for name in message.unused_fields():
            if name not in template and name.strip().lower() not in message.used:
                record.notes.unused_fields.add(f"messages.{name}")
