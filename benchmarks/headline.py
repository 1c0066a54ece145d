"""The figures that a run opens with: whole steps, and then one workload of each op."""

from typing import NamedTuple

from benchmarks import results
from benchmarks.record import Entry
from benchmarks.results import Saved

# By the titles of their records.
STEPS = {
    "steps parakeet_tdt": "Parakeet TDT",
    "steps parakeet_ctc_128": "Parakeet CTC, 128 mels",
    "steps parakeet_ctc": "Parakeet CTC, 80 mels",
    "steps distillation": "SmolLM2 distilled with TRL",
    "steps owsm_ctc": "OWSM-CTC",
    "steps smollm": "SmolLM2-135M",
    "steps wav2vec2": "wav2vec2",
}
# By workload, of which the first row counts.
OPS = {
    "ctc-char": "ctc_loss, 32 classes",
    "ctc-owsm": "ctc_loss, 50,002 classes",
    "rnnt-logits": "rnnt_loss",
    "ce-gpt": "cross_entropy",
    "ce-llama": "cross_entropy",
    "distillation-logits": "distillation_loss",
    "subsample": "subsample_conv2d",
    "conv-merge": "depthwise_conv1d",
    "causal-conv": "depthwise_conv1d, causal",
    "conv-gate": "conv_gate",
    "glu-conv": "glu_conv1d",
    "linear-ctc": "linear_ctc_loss",
    "self-conditioned": "self_conditioned_ctc",
    "transducer-untrained": "linear_rnnt_loss, untrained",
    "transducer": "linear_rnnt_loss",
    "linear-ce": "linear_cross_entropy",
    "log-probs": "linear_log_probs",
    "distillation": "linear_distillation_loss",
}
# What two cores can time in two minutes, beside eager alone.
QUICK_STEPS = ("parakeet_ctc_128", "wav2vec2")
QUICK_OPS = ("ctc-char", "ce-gpt", "ce-llama", "subsample", "conv-gate", "glu-conv", "linear-ctc")


class Gain(NamedTuple):
    label: str
    speed_up: float
    peak_bytes: int
    peers_peak_bytes: int


def of_steps(saved: Saved) -> list[Gain]:
    found = {record["title"]: results.timed(record) for record in results.races(saved)}
    return [
        _gain(label, found[title]["patched"], found[title]["stock"])
        for title, label in STEPS.items()
        if {"patched", "stock"} <= found.get(title, {}).keys()
    ]


def of_ops(saved: Saved) -> list[Gain]:
    gains: dict[str, Gain] = {}
    for record in results.races(saved):
        workload = record["workload"]
        timed = results.timed(record)
        if workload in OPS and {"fastctc", "eager"} <= timed.keys():
            gains.setdefault(workload, _gain(OPS[workload], timed["fastctc"], timed["eager"]))
    return [gains[workload] for workload in OPS if workload in gains]


def _gain(label: str, ours: Entry, peer: Entry) -> Gain:
    return Gain(label, peer["seconds"] / ours["seconds"], ours["peak_bytes"], peer["peak_bytes"])
