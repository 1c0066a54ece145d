"""What `--quick` runs: each op at the size of a real model's step, in bfloat16."""

from typing import NamedTuple

import torch

from fastctc._check.cases import Case
from fastctc._core.op import TABLE


class Workload(NamedTuple):
    full: Case
    checked_rows: int  # the first size in the check, where float64 has to fit beside the others

    def checked(self) -> Case:
        """It takes the same variants of the kernels, so the timings find them compiled."""
        first = next(iter(self.full.sizes))
        return self.full._replace(sizes=self.full.sizes | {first: self.checked_rows})


def _workload(op: str, checked_rows: int, dropout_p: float = 0.0, **sizes: int) -> Workload:
    return Workload(Case(op, sizes, torch.bfloat16, dropout_p), checked_rows)


def workloads() -> dict[str, Workload]:
    """By name, with those that take longest to compile first. An op that has none here gets the
    last of its usual sizes."""
    head = dict(B=32, T=376, D=1_024, V=50_002, L=100)
    chosen = {
        "conv-gate": _workload("conv_gate", 8, dropout_p=0.1, B=32, T=376, C=2_048, K=31),
        "glu-conv": _workload("glu_conv1d", 8, B=32, T=376, C=1_024, K=31),
        "depthwise": _workload("depthwise_conv1d", 8, B=32, T=376, C=2_048, K=31),
        "causal-packed": _workload("depthwise_conv1d", 2, B=8, T=4_096, C=4_096, K=4, documents=16),
        "causal-contiguous": _workload("causal_conv1d_fn", 2, B=8, T=4_096, C=4_096, K=4),
        "subsample": _workload("subsample_conv2d", 2, B=32, T=1_600, F=128, C=256),
        "transducer": _workload(
            "linear_rnnt_loss", 4, B=32, T=235, U=75, H=640, V=1_024, durations=5
        ),
        "rnnt-logits": _workload("rnnt_loss", 2, B=32, T=200, U=50, V=1_025, durations=0),
        "self-conditioned": _workload("self_conditioned_ctc", 2, **head),
        "linear-ctc": _workload("linear_ctc_loss", 2, **head),
        "linear-ce": _workload("linear_cross_entropy", 256, N=4_096, D=1_024, V=128_256),
        "linear-ce-gpt": _workload("linear_cross_entropy", 256, N=8_192, D=768, V=50_257),
        "log-probs": _workload("linear_log_probs", 256, N=4_096, D=1_024, V=128_256),
        "distillation": _workload("linear_distillation_loss", 256, N=4_096, D=1_024, V=128_256),
        "distillation-logits": _workload("distillation_loss", 256, N=4_096, V=128_256),
        "ce-llama": _workload("cross_entropy", 256, N=8_192, V=128_256),
        "ctc-char": _workload("ctc_loss", 32, B=32, T=750, V=32, L=200),
        "ctc-owsm": _workload("ctc_loss", 2, B=32, T=376, V=50_002, L=100),
        "align": _workload("forced_align", 4, B=32, T=750, V=32, L=200),
    }
    covered = {workload.full.op for workload in chosen.values()}
    for name in TABLE.keys() - covered:
        sizes = TABLE[name].sizes[-1]
        chosen[name] = _workload(name, next(iter(sizes.values())), **sizes)
    return chosen
