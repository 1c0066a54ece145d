"""warp-transducer's loss, which is ESPnet's `criterion_transducer`, and which NeMo can use."""

import torch
from torch import Tensor

from fastctc._patch.libraries.transducer.loss import Batch, LossModule, LossSwap, reduce_as_warp
from fastctc._patch.logits.losses import as_torch_returns
from fastctc._patch.swap.known import Known

PACKAGE = "warprnnt_pytorch"


class WarpLoss(LossSwap[LossModule]):
    known = Known[LossModule]((PACKAGE, "RNNTLoss"))
    label_dtype = torch.int32

    def compute(self, loss: LossModule, batch: Batch) -> Tensor:
        fastemit_lambda = getattr(loss, "fastemit_lambda", 0.0)  # which only some forks have
        losses = batch.losses(blank=loss.blank, fastemit_lambda=fastemit_lambda)
        return as_torch_returns(reduce_as_warp(losses, loss.reduction), batch.logits)
