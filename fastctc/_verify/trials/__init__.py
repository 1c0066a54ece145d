"""Each primitive's small problems. A function here has the name of its primitive, and takes a
`Miniature` and then the arguments of the real call."""

from collections.abc import Callable, Iterator

from fastctc._verify.trials import conv, ctc, divergence, subsample, tokens, transducer
from fastctc._verify.trials.trial import Trial

__all__ = ["TRIALS", "Trial"]

TRIALS: dict[str, Callable[..., Iterator[Trial]]] = {
    "align": ctc.align,
    "cell_gradient": transducer.cell_gradient,
    "cell_scores": transducer.cell_scores,
    "conv_backward": conv.conv_backward,
    "conv_forward": conv.conv_forward,
    "ctc_chunk": ctc.ctc_chunk,
    "ctc_forward": ctc.ctc_forward,
    "ctc_labels": ctc.ctc_labels,
    "dead_frames": ctc.dead_frames,
    "divergence": divergence.divergence,
    "divergence_gradient": divergence.divergence_gradient,
    "joiner_gradient": transducer.joiner_gradient,
    "joiner_rows": transducer.joiner_rows,
    "joiner_scores": transducer.joiner_scores,
    "label_layer": ctc.label_layer,
    "rescale": tokens.rescale,
    "row_gradient": ctc.row_gradient,
    "subsample_backward": subsample.subsample_backward,
    "subsample_forward": subsample.subsample_forward,
    "token_chunk": tokens.token_chunk,
    "token_gradient": tokens.token_gradient,
    "token_loss": tokens.token_loss,
    "token_total": tokens.token_total,
    "total": tokens.total,
    "transducer_lattice": transducer.transducer_lattice,
}
