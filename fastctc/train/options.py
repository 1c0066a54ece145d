"""The command's flags. docs/training.md says what each of them means."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

Strategy = Literal["ddp", "fsdp", "hsdp"]


@dataclass(frozen=True)
class Options:
    """The flags that both tasks have."""

    task: ClassVar[str]

    # The run.
    out: Path
    steps: int
    resume: bool
    save_every: int
    keep: int | None
    eval: Path | None
    eval_every: int

    # What is learnt.
    batch_size: int
    lr: float
    warmup: int
    weight_decay: float
    clip: float
    dropout: float | None
    no_augment: bool
    seed: int

    # How it is computed.
    parallel: Strategy
    shard_size: int | None
    microbatch_size: int | None
    precision: Literal["fp32", "bf16", "fp16"]
    ops: Literal["fastctc", "torch"]


@dataclass(frozen=True)
class SpeechOptions(Options):
    task = "speech"

    manifest: Path
    preset: str
    tokenizer: Path | None
    init: Path | None


@dataclass(frozen=True)
class TextOptions(Options):
    task = "text"

    data: Path
    model: str
    context: int | None
    lora: bool
    lora_rank: int | None  # It is None without LoRA.


# These defaults depend on what is trained: a preset of speech, or text with or without LoRA.
_DEFAULTS: dict[str, dict[str, float]] = {
    "tiny": dict(batch_size=8, lr=4e-3, warmup=40, clip=5.0),
    "owsm": dict(batch_size=256, microbatch_size=4, lr=2e-4, warmup=60_000, clip=5.0),
    "lora": dict(batch_size=8, lr=5e-4, warmup=10, clip=1.0, lora_rank=8),
    "full": dict(batch_size=8, lr=5e-5, warmup=10, clip=1.0),
}


def parse(arguments: Sequence[str] | None) -> SpeechOptions | TextOptions:
    parser = argparse.ArgumentParser(
        prog="python -m fastctc.train",
        description="Trains on fastctc's ops. For several processes, start it with torchrun.",
    )
    tasks = parser.add_subparsers(dest="task", required=True)
    speech = tasks.add_parser("speech", help="train an OWSM-CTC model", allow_abbrev=False)
    _add_speech_flags(speech)
    _add_common_flags(speech)
    text = tasks.add_parser("text", help="fine-tune a causal language model", allow_abbrev=False)
    _add_text_flags(text)
    _add_common_flags(text)

    flags = vars(parser.parse_args(arguments))
    if flags["eval_every"] and flags["eval"] is None:
        parser.error("--eval-every needs --eval")
    if flags.get("lora_rank") and not flags["lora"]:
        parser.error("--lora-rank needs --lora")

    def use_defaults(kind: str) -> None:
        for name, value in _DEFAULTS[kind].items():
            if flags[name] is None:
                flags[name] = value

    if flags.pop("task") == "speech":
        use_defaults(flags["preset"])
        return SpeechOptions(**flags)
    use_defaults("lora" if flags["lora"] else "full")
    return TextOptions(**flags)


def _number(kind: type[int | float], low: float, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for numbers that are at least `low`, and below `high`."""

    def convert(text: str) -> float:
        value = kind(text)
        if not low <= value < high:
            limit = f"below {high}" if high < math.inf else "finite"
            raise argparse.ArgumentTypeError(f"must be at least {low} and {limit}, not {text}")
        return value

    convert.__name__ = kind.__name__  # argparse shows this name if the text is no number.
    return convert


_COUNT = _number(int, 1)
_WHOLE = _number(int, 0)
_AMOUNT = _number(float, 0)


def _add_speech_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--manifest", type=Path, required=True, metavar="FILE", help="JSON or a table of clips")
    add("--preset", choices=("tiny", "owsm"), default="tiny", help="the model's size (tiny)")
    add("--tokenizer", type=Path, metavar="FILE", help="a SentencePiece model (else characters)")
    add("--init", type=Path, metavar="FILE", help="weights to start from: ESPnet's, or a model.pt")


def _add_text_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="plain text, JSON or a table")
    add("--model", required=True, metavar="NAME_OR_DIR", help="a transformers model")
    add("--context", type=_number(int, 2), metavar="N", help="tokens a window (up to 1024)")
    add("--lora", action="store_true", help="train a LoRA adapter on every linear layer")
    add("--lora-rank", type=_COUNT, metavar="N", help="(8)")


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    add("--steps", type=_WHOLE, default=1000, metavar="N", help="the step to stop at (1000)")
    add("--resume", action="store_true", help="go on from the last complete checkpoint in DIR")
    add("--save-every", type=_WHOLE, default=500, metavar="N", help="and at the end (500)")
    add("--keep", type=_COUNT, metavar="N", help="how many checkpoints to keep (all)")
    add("--eval", type=Path, metavar="FILE", help="data to evaluate on, at the start and the end")
    add("--eval-every", type=_WHOLE, default=0, metavar="N", help="and every N steps")

    add = parser.add_argument_group("what is learnt").add_argument
    add("--batch-size", type=_COUNT, metavar="N", help="examples a step, over all processes")
    add("--lr", type=_AMOUNT, help="the peak learning rate")
    add("--warmup", type=_WHOLE, metavar="N", help="the steps until it is reached")
    add("--weight-decay", type=_AMOUNT, default=0.0, help="AdamW's (0)")
    add("--clip", type=_AMOUNT, metavar="NORM", help="the largest gradient norm; 0 for no limit")
    add("--dropout", type=_number(float, 0, 1), metavar="P", help="for all the model's own rates")
    add("--no-augment", action="store_true", help="turn off the augmentation of speech")
    add("--seed", type=_number(int, 0, 2**63), default=0, metavar="N", help="(0)")

    add = parser.add_argument_group("how it is computed").add_argument
    add("--parallel", choices=("ddp", "fsdp", "hsdp"), default="ddp", help="(ddp)")
    add("--shard-size", type=_COUNT, metavar="N", help="hsdp's processes to a copy (a node's)")
    add("--microbatch-size", type=_COUNT, metavar="N", help="examples a process runs at once")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="autocast's (fp32)")
    add("--ops", choices=("fastctc", "torch"), default="fastctc", help="(fastctc)")
