"""`python -m fastctc.train`: reads the flags and the data, then runs the loop."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from fastctc.train.options import fixed, parse
from fastctc.train.task import Task, UserError

PACKAGES = {
    "speech": ("numpy", "tqdm", "av", "soxr", "rapidfuzz"),
    "text": ("numpy", "tqdm", "transformers"),
}


def _require_packages(options: argparse.Namespace) -> None:
    names = [*PACKAGES[options.task]]
    names += ["peft"] if getattr(options, "lora", False) else []
    names += ["accelerate"] if options.task == "text" and options.parallel != "ddp" else []
    names += ["sentencepiece"] if getattr(options, "tokenizer", None) else []
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"{', '.join(missing)} must be installed: the trainer's dependencies are fastctc's "
            '`train` extra, as in pip install -e ".[train]"'
        )


def _load_task(options: argparse.Namespace, shards: int = 0) -> Task:
    if options.task == "speech":
        from fastctc.train.speech import Speech

        return Speech(options, shards)
    from fastctc.train.text import Text

    return Text(options, shards)


def _run(options: argparse.Namespace) -> None:
    _require_packages(options)
    from fastctc.train.checkpoint import model_digest
    from fastctc.train.loop import Trainer
    from fastctc.train.parallel import start_world
    from fastctc.train.run_folder import RunFolder

    with (
        start_world(options.parallel, options.shard_size) as world,
        RunFolder(options.out, world) as folder,
    ):
        if not options.resume:
            folder.require_unused()  # before the slow part
        task = _load_task(options, world.shards)
        for note in task.notes:
            world.say(note)
        if not any(any(example.totals) for example in task.examples):
            world.say("No example has a target, so every step will be skipped and nothing learnt")
        trainer = Trainer(options, task, world, folder)
        settings = fixed(options) | dict(data=task.data, model=model_digest(task.model))
        folder.claim(settings, options.resume, task.once_misread)
        trainer.run()


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        _run(options)
    except (UserError, OSError) as error:
        # On every rank: torchrun stops the others as soon as one has failed.
        sys.stderr.write(f"fastctc.train: error: {error}\n")
        return 2
    except KeyboardInterrupt:
        sys.stderr.write("fastctc.train: interrupted; --resume goes on from the last checkpoint\n")
        return 130
    return 0
