"""`subsample_conv2d`: the subsampling primitive, with its input padded and its filters packed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments, AutogradOp, Needs, Tensors
from fastctc._core.routes import Call, register
from fastctc._ops.conv import arguments
from fastctc._ops.conv.arguments import as_choice
from fastctc._ops.conv.convolution import cast
from fastctc._primitives import frame_mask, result_dtype
from fastctc._primitives.subsample import (
    LEFT_PADDING,
    TAPS,
    SubsampleGradients,
    SubsampleProblem,
    halved,
)
from fastctc._torch.devices import check_lengths, debugging, to_device
from fastctc.backends.base import SHAPES_ONLY, Backend

_ACTIVATIONS = ("relu", "silu")
_MAX_FRAME_ELEMENTS = 1 << 24  # offsets within a frame take 32 bits on a GPU


@entry(Tensor)
def subsample_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    depthwise_weight: Tensor,
    depthwise_bias: Tensor | None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    activation: str = "relu",
    padding: str = "same",
) -> Call:
    """The start of a FastConformer, without the first convolution's result ever being stored:

        hidden = F.relu(F.conv2d(x[:, None], weight, bias, stride=2, padding=1))
        out = F.conv2d(hidden, depthwise_weight, depthwise_bias, stride=2, padding=1, groups=C)
        out.permute(0, 2, 3, 1)

    Args:
        x: `(B, T, F)`, with any strides.
        weight: `(C, 1, 3, 3)`, as is `depthwise_weight`.
        bias: `(C,)` or None, as is `depthwise_bias`.
        lengths: each sample's frames. After each convolution, the frames past the sample's new end
            are zeroed. `x` itself is not masked, and the frame that follows a sample may be read.
        activation: `"relu"` or `"silu"`.
        padding: `"same"`, with which each convolution maps a size or a length n to `(n + 1) // 2`.
            Or `"causal"`, which puts two zeros first and one last along both T and F, as NeMo
            does, and gives `n // 2 + 1`.

    Returns:
        A contiguous `(B, T', F', C)` tensor.
    """
    batch, time, bins = arguments.frames_shape(x, "F")
    if time == 0 or bins == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}, but needs at least one frame and one bin")
    shape = checks.require_floats("weight", weight).shape
    if len(shape) != 4 or shape[1:] != (1, 3, 3):
        raise ValueError(f"weight must have shape (C, 1, 3, 3), not {tuple(shape)}")
    channels = shape[0]
    if bins * max(channels, 1) > _MAX_FRAME_ELEMENTS:
        raise ValueError(
            f"x has {bins} bins and weight {channels} channels, whose product is above the limit "
            f"of {_MAX_FRAME_ELEMENTS}"
        )
    arguments.require_shape("depthwise_weight", depthwise_weight, shape)
    for name, given in (("bias", bias), ("depthwise_bias", depthwise_bias)):
        if given is not None:
            arguments.require_shape(name, given, (channels,))

    dtype = checks.product_dtype(
        "x",
        x,
        weight=weight,
        bias=bias,
        depthwise_weight=depthwise_weight,
        depthwise_bias=depthwise_bias,
    )
    lengths = arguments.optional_lengths(lengths, batch)
    inputs = Inputs(cast(x, dtype), weight, bias, depthwise_weight, depthwise_bias, lengths)
    return _ROUTES.call_with(inputs, _as_options(activation, padding))


class SubsampleConv2d(nn.Module):
    """`fastctc.subsample_conv2d` with the parameters, and the initial values, of
    `nn.Conv2d(1, channels, 3)` and then `nn.Conv2d(channels, channels, 3, groups=channels)`."""

    bias: nn.Parameter | None
    depthwise_bias: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        *,
        bias: bool = True,
        activation: str = "relu",
        padding: str = "same",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _as_options(activation, padding)
        self.activation = activation
        self.padding = padding

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(channels, *shape, device=device, dtype=dtype))

        self.weight = parameter(1, 3, 3)
        self.register_parameter("bias", parameter() if bias else None)
        self.depthwise_weight = parameter(1, 3, 3)
        self.register_parameter("depthwise_bias", parameter() if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = TAPS**-0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        return subsample_conv2d(
            x,
            self.weight,
            self.bias,
            self.depthwise_weight,
            self.depthwise_bias,
            lengths=lengths,
            activation=self.activation,
            padding=self.padding,
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, activation={self.activation!r}, padding={self.padding!r}"


def plain_subsample_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    depthwise_weight: Tensor,
    depthwise_bias: Tensor | None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    activation: str = "relu",
    padding: str = "same",
) -> Tensor:
    left = LEFT_PADDING[padding]
    frames = None if lengths is None else torch.as_tensor(lengths, device=x.device)

    def convolve(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal frames
        if left == 2:
            image = F.pad(image, (1, 0, 1, 0))
        image = F.conv2d(image, weight, bias, stride=2, padding=1, groups=image.shape[1])
        if frames is None:
            return image
        frames = halved(frames, left)
        return image.where(frame_mask(frames, image.shape[2])[:, None, :, None], 0)

    hidden = getattr(F, activation)(convolve(x[:, None], weight, bias))
    return convolve(hidden, depthwise_weight, depthwise_bias).permute(0, 2, 3, 1)


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    depthwise_weight: Tensor
    depthwise_bias: Tensor | None
    lengths: Tensor | None


class Options(NamedTuple):
    left: int
    activation: str


class SubsampleConv2dOp(AutogradOp[Inputs, Options, Inputs]):
    function_name = "SubsampleConv2dFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Inputs
    differentiable = Inputs._fields[:5]
    rounds_inside = True
    sizes = (dict(B=2, T=9, F=5, C=6), dict(B=4, T=200, F=80, C=256))

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, bins, channels = sizes
        return dict(
            x=make.normal(batch, time, bins),
            weight=make.normal(channels, 1, 3, 3, scale=1 / 3),
            bias=make.normal(channels),
            depthwise_weight=make.normal(channels, 1, 3, 3, scale=1 / 3),
            depthwise_bias=make.normal(channels),
            lengths=(time - 2 * torch.arange(batch)).clamp(min=0),  # one more frame may be read
            activation="silu",  # at ReLU's kink, rounding decides an entry's gradient
        )

    def forward(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Inputs]:
        x = inputs.x
        if inputs.lengths is not None:
            can_check = inputs.lengths.is_cpu or x.is_cpu or debugging()
            if can_check and backend is not SHAPES_ONLY:
                check_lengths("lengths", inputs.lengths.tolist(), x.shape[1], "the frames of x")
            # A copy, since the caller is free to change theirs before backward.
            inputs = inputs._replace(lengths=to_device("lengths", inputs.lengths, x.device).clone())
        out = x.new_empty(_result_shape(inputs, options))
        backend.subsample_forward(_as_problem(inputs, options), out)
        return (out,), inputs

    def backward(
        self,
        backend: Backend,
        saved: Inputs,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        problem = _as_problem(saved, options)
        batch, height, width = problem.image.shape
        by_patches = None
        if needs[0]:
            by_patches = problem.image.new_empty(batch, height // 2, width // 2, TAPS)
        out = SubsampleGradients(torch.empty_like(problem.filters), by_patches)
        backend.subsample_backward(problem, upstream[0].contiguous(), out)

        by_x = None if by_patches is None else _fold(by_patches, problem)
        by_parameters = out.by_filters.t().split_with_sizes([TAPS, 1, TAPS, 1], 1)
        gradients = (by_x, *by_parameters)
        return [
            None if given is None or not is_needed else _shaped_as(given, gradient)
            for given, gradient, is_needed in zip(saved, gradients, needs, strict=False)
        ]

    def forward_flops(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> int:
        return sum(_flops(inputs, options))

    def backward_flops(
        self,
        backend: Backend,
        saved: Inputs,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> int:
        """Backward computes the first convolution again."""
        first, depthwise = _flops(saved, options)
        return (2 + needs[0]) * first + 2 * depthwise


_ROUTES = register(SubsampleConv2dOp(subsample_conv2d, plain_subsample_conv2d))


def _as_options(activation: str, padding: str) -> Options:
    left = LEFT_PADDING[as_choice("padding", padding, tuple(LEFT_PADDING))]
    return Options(left, as_choice("activation", activation, _ACTIVATIONS))


def _result_shape(inputs: Inputs, options: Options) -> tuple[int, int, int, int]:
    batch, time, bins = inputs.x.shape
    left = options.left
    out_time = halved(halved(time, left), left)
    out_bins = halved(halved(bins, left), left)
    return batch, out_time, out_bins, inputs.weight.shape[0]


def _as_problem(inputs: Inputs, options: Options) -> SubsampleProblem:
    x = inputs.x
    _, time, bins = x.shape
    batch, out_time, out_bins, channels = _result_shape(inputs, options)
    dtype = result_dtype(x)
    start = 3 * options.left
    image = x.new_zeros(batch, 4 * out_time + 3, 4 * out_bins + 3, dtype=dtype)
    image[:, start : start + time, start : start + bins] = x

    rows = []
    for weight, bias in (inputs[1:3], inputs[3:5]):
        assert weight is not None
        rows.append(weight.flatten(1).t())
        rows.append(weight.new_zeros(1, channels) if bias is None else bias[None])
    filters = torch.cat(rows).to(dtype).contiguous()
    lengths = to_device("lengths", inputs.lengths, x.device)
    return SubsampleProblem(image, filters, lengths, time, bins, *options)


def _fold(by_patches: Tensor, problem: SubsampleProblem) -> Tensor:
    """The gradient by `x`."""
    size = problem.image.shape[1:]
    by_image = F.fold(by_patches.flatten(1, 2).mT, size, kernel_size=3, stride=2)[:, 0]
    start = 3 * problem.left
    return by_image[:, start : start + problem.time, start : start + problem.bins]


def _shaped_as(given: Tensor, gradient: Tensor | None) -> Tensor:
    assert gradient is not None
    return given.new_empty(given.shape).copy_(gradient.reshape(given.shape))


def _flops(inputs: Inputs, options: Options) -> tuple[int, int]:
    """Of each convolution, over all frames."""
    _, time, bins = inputs.x.shape
    batch, out_time, out_bins, channels = _result_shape(inputs, options)
    per_place = 2 * TAPS * batch * channels
    hidden_places = halved(time, options.left) * halved(bins, options.left)
    return per_place * hidden_places, per_place * out_time * out_bins
