import pytest

from fastctc._linear import selection
from fastctc._ops.transducer import cell_layer


@pytest.fixture
def skipping(monkeypatch):
    """Makes calls skip cells however small they are."""
    monkeypatch.setattr(cell_layer, "WORTH_CHOOSING", 0)
    monkeypatch.setattr(selection, "WORTH_A_WAIT", 0)
