"""The `speech` task: OWSM-CTC on a manifest of clips. `task.py` puts it together."""

from fastctc.train.speech.transcriber import Transcriber

__all__ = ["Transcriber"]
