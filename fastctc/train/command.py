"""`python -m fastctc.train`: reads the flags and the data, then runs the loop."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from contextlib import closing

from fastctc.train.options import FIXED, parse
from fastctc.train.task import UserError


def _run(options: argparse.Namespace) -> None:
    from fastctc.train.checkpoint import model_digest
    from fastctc.train.loop import Trainer
    from fastctc.train.parallel import say, start_world
    from fastctc.train.run_folder import RunFolder

    with (
        start_world(options.parallel, options.shard_size) as world,
        closing(RunFolder(options.out)) as folder,
    ):
        if not options.resume:
            folder.require_unused()  # before the slow part
        module = importlib.import_module(f"fastctc.train.{options.task}")  # with its own packages
        task = getattr(module, options.task.title())(options, world.shards)
        if not any(any(example.totals) for example in task.examples):
            say("No example has a target, so every step will be skipped and nothing learnt")
        trainer = Trainer(options, task, world, folder)
        settings = {name: getattr(options, name) for name in FIXED if name in options}
        settings |= dict(data=task.data, model=model_digest(task))
        folder.claim(settings, options.resume, task.reading)
        trainer.run()


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _run(parse(arguments))
        return 0
    except (UserError, OSError) as error:
        status, message = 2, f"error: {error}"
    except ModuleNotFoundError as error:
        status, message = 2, f'error: {error} (the trainer needs pip install -e ".[train]")'
    except KeyboardInterrupt:
        status, message = 130, "interrupted; --resume goes on from the last checkpoint"
    # On every rank: torchrun stops the others as soon as one has failed.
    sys.stderr.write(f"fastctc.train: {message}\n")
    return status
