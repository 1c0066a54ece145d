"""The settings that shape a run's curve, which a resumed run must therefore repeat."""

from pathlib import Path
from typing import NamedTuple

from torch import nn

from fastctc.train.errors import UserError
from fastctc.train.options import Options
from fastctc.train.parallel.processes import on_first_rank
from fastctc.train.parallel.strategies import whole
from fastctc.train.task import AnyTask, digest

Settings = dict[str, object]

# The version of the rules for input files. If a change gives some file another digest, raise this
# and say in earlier_releases.py which files those are.
READING = 3


class Description(NamedTuple):
    """What a run's run.json says."""

    settings: Settings
    reading: int | None  # The earliest runs did not record it.


def settings_of(options: Options, task: AnyTask) -> Settings:
    """Every rank must call this."""
    return {
        "task": options.task,
        "batch_size": options.batch_size,
        "lr": options.lr,
        "warmup": options.warmup,
        "weight_decay": options.weight_decay,
        "clip": options.clip,
        "seed": options.seed,
        "dropout": options.dropout,
        "no_augment": options.no_augment,
        **task.settings,
        "data": task.data.digest(),
        "model": model_digest(task.model.module),
    }


def model_digest(module: nn.Module) -> str:
    """Covers every shape, and a sample of each frozen weight, since no checkpoint holds those."""
    parts: list[object] = []
    for name, parameter in sorted(module.named_parameters()):
        shape = tuple(parameter.shape)
        if parameter.requires_grad:
            parts.append((name, shape, True))
        else:
            sample = whole(parameter).flatten()[:64].float().tolist()
            parts.append((name, shape, sample))
    return digest(parts)


@on_first_rank
def require_same_run(folder: Path, stored: Settings, settings: Settings) -> None:
    changes = []
    for name, old in stored.items():
        new = settings.get(name, old)  # Another task has other flags.
        if new != old:
            changes.append(_describe_change(name, old, new))
    if changes:
        raise UserError(f"cannot resume {folder} as another run: {'; '.join(changes)}")


def _describe_change(name: str, old: object, new: object) -> str:
    if name == "data":
        return "the training data or its tokens changed"
    if name == "model":
        return "the model changed"
    flag = "the task" if name == "task" else f"--{name.replace('_', '-')}"
    return f"{flag} was {old}, and is now {new}"
