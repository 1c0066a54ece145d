import gc

import pytest

from fastctc._patch.libraries.transducer import trial
from fastctc._patch.logits.projection import Projection
from fastctc._patch.swap import usage


@pytest.fixture(autouse=True)
def _nothing_compiled():
    usage.compiled_reasons.clear()


@pytest.fixture
def formed(monkeypatch):
    """The shape of all logits that have been put off, and then computed after all, but for those
    on which `patch` tries a joiner."""
    of_trial = (2, trial.FRAMES, trial.STATES, trial.CLASSES)
    seen, real = [], Projection.compute

    def compute(self, **options):
        fresh, logits = self.logits is None, real(self, **options)
        seen.extend([logits.shape] * (fresh and logits.shape != of_trial))
        return logits

    monkeypatch.setattr(Projection, "compute", compute)
    return seen


@pytest.fixture
def no_collection(monkeypatch):
    """Trainer collects garbage before it trains, which takes longer than a tiny model's steps."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
