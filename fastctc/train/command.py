"""`python -m fastctc.train`: reads the flags and the data, then runs the loop.

Most imports are inside functions. The trainer's packages are optional, so a missing one must fail
where `main` can explain it, and neither task should need the packages of the other.
"""

import sys
from collections.abc import Sequence
from contextlib import closing

from fastctc.train.errors import UserError
from fastctc.train.options import SpeechOptions, TextOptions, parse
from fastctc.train.task import AnyTask


def load_task(options: SpeechOptions | TextOptions, shards: int = 0) -> AnyTask:
    """Reads the data and makes the model, which is on the meta device if it will have shards."""
    if isinstance(options, SpeechOptions):
        from fastctc.train.speech.task import speech_task

        return speech_task(options, shards)

    from fastctc.train.text.task import text_task

    return text_task(options, shards)


def _train(options: SpeechOptions | TextOptions) -> None:
    from fastctc.train import earlier_releases
    from fastctc.train.loop import Trainer
    from fastctc.train.parallel.processes import say, start_world
    from fastctc.train.run.folder import RunFolder
    from fastctc.train.run.settings import require_same_run, settings_of

    with (
        start_world(options.parallel, options.shard_size) as world,
        closing(RunFolder(options.out)) as folder,
    ):
        if not options.resume:
            folder.require_unused()  # Loading is slow, so this should fail before it.
        task = load_task(options, world.shards)
        if not any(any(example.totals) for example in task.data.examples):
            say("No example has a target, so every step will be skipped and nothing learnt")
        trainer = Trainer(options, task, world, folder)

        settings = settings_of(options, task)
        description = folder.claim(settings, options.resume)
        stored = earlier_releases.settings_to_repeat(description, settings, options, task)
        require_same_run(options.out, stored, settings)
        trainer.run()


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    try:
        _train(parse(arguments))
    except (UserError, OSError) as error:
        _complain(f"error: {error}")
        return 2
    except ModuleNotFoundError as error:
        _complain(f'error: {error} (the trainer needs pip install -e ".[train]")')
        return 2
    except KeyboardInterrupt:
        _complain("interrupted; --resume goes on from the last checkpoint")
        return 130
    return 0


def _complain(message: str) -> None:
    """Every rank writes this, because torchrun stops the others as soon as one has failed."""
    sys.stderr.write(f"fastctc.train: {message}\n")
