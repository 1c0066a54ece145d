"""A thin training loop that shows how to use the ops: `python -m fastctc.train --help`.

It is no framework. Its flags, the files that it writes and `speech.Transcriber` are public. Its
other Python names are not.

Start with `loop.py`, and with `task.py`, which says what the loop needs of a task. `speech/` and
`text/` are the two tasks, and both read their data through `files/`. `parallel/` divides the model
and the batches among the processes, and `run/` keeps the checkpoints and the logs. Whatever is
there only so that the runs of earlier releases resume is in `earlier_releases.py`.
"""

__all__: list[str] = []
