"""Random programs give the same on a patched head as on the stock one."""

from collections import Counter

import pytest
from logits_programs import REFUSALS, outcome

pytestmark = pytest.mark.filterwarnings("ignore")  # the programs do much that torch warns of


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.release)])
def test_random_programs(count):
    outcomes = Counter()
    seed = 0
    while outcomes.total() - outcomes["stock raises"] < count:
        outcomes[outcome(seed)] += 1
        seed += 1
    print(dict(outcomes))
    assert outcomes["fused"] > 0.35 * count
    assert sum(outcomes[refusal] for refusal in REFUSALS) < 0.04 * count
    assert outcomes["stock raises"] < 0.3 * count
