"""Lets one warm-up call load the kernels that a CUDA graph capture of the same call needs.

A call reads the lengths of concatenated targets from the GPU, and sizes its kernels for the longest
target. A capture cannot read them, so it sizes the kernels for the longest that could be there.
"""

from fastctc._ctc.arguments import MAX_TARGET_LENGTH
from fastctc.backends.interface import Backend, CtcProblem, empty_ctc_results, max_columns

_REMEMBERED = 4096
_loaded: set[tuple[object, ...]] = set()


def load_for_capture(
    backend: Backend, problem: CtcProblem, compact: CtcProblem | None = None
) -> None:
    """Runs a capture's `ctc_forward` on no samples, once for each shape.

    `problem` had its target lengths on the GPU. A fused head gives `compact`, the problem on the
    label columns alone that it ran instead.
    """
    bound = min(problem.targets.shape[-1], MAX_TARGET_LENGTH)
    if problem.longest == bound:
        return
    ran, (_, time, width) = compact or problem, problem.x.shape
    if compact is not None:
        width = max_columns(problem._replace(longest=bound))
    sizes = (time, width, min(bound, time))
    key = (backend, ran.x.device, ran.x.dtype, sizes, ran.from_logits, ran.need_grad)
    if key in _loaded:
        return
    empty = ran._replace(
        x=ran.x[:0] if compact is None else ran.x.new_empty(0, time, width),
        targets=ran.targets if compact is None else ran.targets.new_empty(0, bound),
        input_lengths=ran.input_lengths[:0],
        target_lengths=ran.target_lengths[:0],
        weight=None if ran.weight is None else ran.weight[:0],
        longest=bound,
    )
    backend.ctc_forward(empty, empty_ctc_results(empty))
    if len(_loaded) == _REMEMBERED:
        _loaded.clear()
    _loaded.add(key)
