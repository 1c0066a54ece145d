"""What a line of a text file asks the model to learn."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from fastctc.train.files.record import Record
from fastctc.train.text.chats import read_turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NOTHING_TO_SCORE = "have an empty text or completion, which scores nothing"


class Document(NamedTuple):
    record: Record
    prompt: str
    completion: str
    weight: float
    is_turn: bool = False  # For the turn of a chat, `completion` repeats the prompt.


def read_documents(
    records: Iterable[Record], tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[Document]:
    for record in records:
        weight = record.weight()
        if is_chat(record):
            for turn in read_turns(record, tokenizer):
                yield Document(record, turn.prompt, turn.whole, weight * turn.weight, is_turn=True)
        else:
            _require_agreement_with_messages(record)
            if record.has("prompt") or record.has("completion"):
                yield _read_pair(record, weight)
            elif not record.has("text") and record.fields.get("completion") == "":
                record.note(NOTHING_TO_SCORE)  # A table's row has left both of its cells empty.
            else:
                yield Document(record, "", record.text("text"), weight)
        record.note_unused()


def is_chat(record: Record) -> bool:
    """Many data sets have a chat twice: as its messages, and written out. The latter is used."""
    is_written_out = record.fields.get("text") or record.fields.get("completion")
    return record.has("messages") and not is_written_out


def _require_agreement_with_messages(record: Record) -> None:
    messages = record.fields.get("messages")
    if not isinstance(messages, list):
        return
    written = "".join(str(record.fields.get(name)) for name in ("text", "prompt", "completion"))
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, str) and content.strip() not in written:
            other = "text" if record.fields.get("text") else "completion"
            record.fail(f'"messages" and "{other}" hold different texts: remove one of them')


def _read_pair(record: Record, weight: float) -> Document:
    if record.has("text"):
        record.fail('a line has "text", or "prompt" and "completion", but not both')
    prompt = record.text("prompt")
    for name in ("system", "instruction"):
        if record.fields.get(name) and record.text(name).strip() not in prompt:
            fix = 'write it into "prompt", use "messages", or remove it'
            record.fail(f'"{name}" has no place beside a prompt: {fix}')
    return Document(record, prompt, record.text("completion"), weight)
