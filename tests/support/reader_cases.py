"""The trainer's tasks as they are made from a data file, and audio as encoders write it."""

from fastctc.train.command import load_task
from fastctc.train.options import parse
from train_cases import flags, write_lines

# "on" opens a turn of the user's, "under" one of the assistant's, and "tree" the system's.
TEMPLATE = (
    "<s> {% for m in messages %}{{ dict(assistant='under', system='tree').get(m.role, 'on') }} "
    "{{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}under {% endif %}"
)


def task_from(*arguments, shards=0):
    return load_task(parse([*map(str, arguments), "--out", "unused"]), shards)


def speech_task(path, rows, *more):
    return task_from(*flags(path.parent, "speech", write_lines(path, rows)), *more)


def text_task(inputs, path, rows, *more):
    return task_from(*flags(inputs, "text", write_lines(path, rows)), "--ops", "torch", *more)


def encode(path, codec, wave, rate, container=None):
    """Returns the file's bytes."""
    import av

    with av.open(str(path), "w", container) as out:
        stream = out.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None].float().numpy(), "flt", "mono")
        frame.rate = rate
        frame.pts = 0
        out.mux([*stream.encode(frame), *stream.encode()])
    return path.read_bytes()
