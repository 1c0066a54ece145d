"""ESPnet's gating unit on a GPU, where its mask cannot be read without a wait."""

import pytest
import torch
from masked_gating import AT_THE_END, AT_THE_START, units

pytestmark = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")


def test_a_sample_whose_padding_is_not_at_its_end_gets_nan(gpu, monkeypatch):
    unit, record, exact = units(monkeypatch)
    x, mask = torch.randn(4, 40, 64), torch.cat([AT_THE_END, AT_THE_START])
    arguments = (x.to(gpu), None, mask.to(gpu))
    unit.to(gpu)(*arguments)  # which loads the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = unit(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    wanted = exact(x.double(), None, mask) * mask.mT
    torch.testing.assert_close(found[:3].cpu(), wanted[:3].float(), rtol=1e-4, atol=1e-4)
    assert found[3].isnan().all()
    assert record.ran == 2
