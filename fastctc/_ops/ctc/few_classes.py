"""A CTC head with so few classes that head.py's product of the label columns would cost more than
it saves. Its logits are formed whole, and go through the kernels of `ctc_loss`."""

from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._linear.arguments import NO_GRADIENTS, GradientDtypes, Layer
from fastctc._linear.layer import output_layer
from fastctc._linear.loss_head import LossAndGradients, gradient_scale_for, largest_size
from fastctc._linear.plan import ChunkPlan, logits_bytes, plan_chunks
from fastctc._linear.products import Products
from fastctc._linear.selection import ALL_ROWS, Selection
from fastctc._ops.ctc.head import NAMES, logits_shape
from fastctc._ops.ctc.label_values import check_values, labels_on, load_for_capture
from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH
from fastctc._primitives import frame_mask
from fastctc._primitives.lattice import CtcLabels, CtcOptions, CtcProblem, empty_ctc_results
from fastctc._primitives.rows import RowGradient

# Classes to a label column. Up to the first number, the whole logits take about as much memory as
# the label columns' would. Beyond the second, their product is a small share of the time.
_ALWAYS = 2
_IN_ONE_CHUNK = 16


def has_few_classes(products: Products, layer: Layer, options: CtcOptions) -> bool:
    batch, time, classes = logits_shape(layer)
    columns = options.longest + 1
    if not batch * time or options.longest == MAX_TARGET_LENGTH:
        return False
    if classes <= _ALWAYS * columns:
        return True
    if classes > _IN_ONE_CHUNK * columns:
        return False
    plan = plan_chunks(batch * time, logits_bytes(products, classes), layer.input.is_cpu)
    return plan.chunks == 1


def loss_and_gradients(
    products: Products, layer: Layer, given: CtcLabels, options: CtcOptions, dtypes: GradientDtypes
) -> LossAndGradients:
    backend = products.backend
    shape = logits_shape(layer)
    (chunk,) = output_layer(products, layer, NO_GRADIENTS, ALL_ROWS, _one_chunk(layer)).chunks()
    logits = chunk.logits.view(shape)
    labels = labels_on(logits.device, given)
    problem = CtcProblem(logits, labels, options, from_logits=True, need_grad=any(dtypes))
    found = empty_ctc_results(problem)
    if not backend.ctc_forward(problem, found):
        check_values(given, layer.input, shape, NAMES)
    if given.target_lengths.is_cuda:
        load_for_capture(backend, problem, given.targets.shape[-1], None)
    if found.posterior is None:
        return LossAndGradients((found.loss,), NO_GRADIENTS, None)

    gradient_scale = gradient_scale_for(products, found.loss, lambda: largest_size(found.scale))
    by_logits = logits.new_empty(shape)
    backend.row_gradient(
        RowGradient(
            x=logits,
            grad=by_logits,
            stats=found.stats,
            frames=found.frames,
            scale=found.scale,
            upstream=found.loss.new_ones(()) if gradient_scale is None else gradient_scale,
            columns=found.columns,
            posterior=found.posterior,
            dense="all",
        )
    )
    by_logits = products.left_operand(by_logits.flatten(0, 1))
    gradients = _layer_gradients(products, layer, dtypes, by_logits, found.frames)
    return LossAndGradients((found.loss,), gradients, gradient_scale)


def _layer_gradients(
    products: Products, layer: Layer, dtypes: GradientDtypes, by_logits: Tensor, frames: Tensor
) -> Tensors:
    """Zeroing the padding takes as long as a product. It matters only where something is not
    finite, which a CPU can find out afterwards."""

    def gradients_of(selection: Selection) -> Tensors:
        output = output_layer(products, layer, dtypes, selection, _one_chunk(layer))
        output.backpropagate(output.lone_chunk(by_logits))
        return output.gradients()

    if by_logits.is_cpu:
        gradients = gradients_of(ALL_ROWS)
        checked = (layer.linear_weight, gradients[1])
        if all(tensor is None or tensor.sum().isfinite() for tensor in checked):
            return gradients
    is_padding = ~frame_mask(frames, layer.input.shape[1])
    return gradients_of(Selection(zeroed=is_padding.view(-1, 1)))


def _one_chunk(layer: Layer) -> ChunkPlan:
    batch, time, _ = layer.input.shape
    return ChunkPlan.lone(batch * time)
