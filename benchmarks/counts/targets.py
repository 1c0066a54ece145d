"""The rows, and their targets. The function that a row names has its definition and shape."""

from typing import NamedTuple

BACKENDS = ("triton", "cuda")


class Row(NamedTuple):
    function: str  # in this package; it takes a backend, and returns `Counts`
    # The must and the aim of each count that has them. These are upper bounds, but for AHEAD.
    targets: dict[str, tuple[float, float | None]]
    backends: tuple[str, ...] = BACKENDS
    judged: tuple[str, ...] = BACKENDS  # the other backends' counts are only shown


class Counts(NamedTuple):
    values: dict[str, float]
    details: list[str]


AHEAD = "frames that loads are issued ahead"
STARVED = "wide rows' kernels that are starved of loads"
FIRST_PASS = "bytes of the first pass for a cell, over a hidden row's"
_CONVOLUTIONS = ("conv_gate", "depthwise_conv1d")
ROWS = {
    "host-time": Row(
        "host_time.host_time",
        {f"time over eager's, {op}": (1.6, 1) for op in ("ctc_loss", *_CONVOLUTIONS)},
        backends=("triton",),
    ),
    "launches": Row(
        "steps.launches",
        {"ctc_loss": (8, 6), "linear_ctc_loss": (28, 20), "self_conditioned_ctc": (42, 30)},
    ),
    "token-launches": Row(
        "steps.token_launches",
        {
            "launches of cross_entropy": (4, 3),
            "launches of cross_entropy, 4 million tokens": (4, None),
        },
        judged=("triton",),
    ),
    "waits": Row("steps.waits", {"host waits in linear_ctc_loss": (0, None)}),
    "passes": Row("kernels.passes", {"passes over a CTC head's chunk": (3, 2)}),
    "token-waits": Row("steps.token_waits", {"host waits in small token heads": (0, None)}),
    "token-passes": Row(
        "wide_rows.token_passes",
        {
            "passes over a token head's chunk": (2, None),
            "passes over the chunk of linear_log_probs' backward": (2, None),
        },
        backends=("triton",),
        judged=("triton",),
    ),
    "occupancy": Row(
        "wide_rows.occupancy", {STARVED: (0, None)}, backends=("triton",), judged=("triton",)
    ),
    "weight-copies": Row("steps.weight_copies", {"weight-sized copies a step": (10, 3)}),
    "sweep-barriers": Row(
        "sweeps.barriers",
        {"barriers a frame": (2, None), AHEAD: (2, None)},
        judged=("triton",),
    ),
    "sweep": Row(
        "sweeps.instructions",
        {"instructions a frame, in the dearer half": (90, 60)},
        judged=("cuda",),
    ),
    "conv-gate": Row(
        "kernels.conv_gate", {"instructions an element": (400, 300), "bytes an element": (25, 20)}
    ),
    "conv-gate-small": Row("kernels.conv_gate_small", {}),
    # An H100's memory leaves time for about 10 instructions a byte.
    "glu-conv": Row(
        "kernels.glu_conv",
        {"instructions an element, K 9": (160, None)}
        | {f"bytes an element, K {K}": (17, None) for K in (31, 9)},
    ),
    "causal-conv": Row(
        "kernels.causal_conv",
        {f"instructions an element, {kind}": (100, None) for kind in ("unpacked", "packed")}
        | {f"bytes an element, {kind}": (10.5, None) for kind in ("unpacked", "packed")},
    ),
    "conv-layouts": Row(
        "conv_layouts.contiguous",
        {
            "instructions an element, over channels-last": (1.2, 1),
            "bytes an element, over channels-last": (1, None),
            "% of loaded bytes in narrow accesses": (50, None),
            "% of stored bytes in narrow accesses": (5, None),
        },
        backends=("triton",),
        judged=("triton",),
    ),
    "cross-entropy": Row(
        "kernels.cross_entropy",
        {
            "instructions an element": (14, 12),
            "instructions an element, with a softcap": (24, 20),
            "float64 instructions a row": (0, None),
        },
    ),
    "transducer": Row(
        "transducer.first_pass", {FIRST_PASS: (1, None)}, backends=("triton",), judged=("triton",)
    ),
    "compiled": Row(
        "variants.compiled",
        {"wav2vec2": (10, 7), "OWSM": (28, 18), "GPT-2's head": (4, 4)},
        backends=("triton",),
    ),
    "scratch": Row("steps.scratch", {"CTC's scratch over torch's": (0.333, None)}),
}
