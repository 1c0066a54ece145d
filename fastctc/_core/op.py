"""How an op is described, and the table of all ops."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from torch import Tensor

from fastctc._core.examples import Maker
from fastctc.backends.base import SHAPES_ONLY, Backend

Arguments: TypeAlias = dict[str, Any]  # of a public function, by name
Needs: TypeAlias = Sequence[bool]  # whether each differentiable argument needs its gradient
Tensors: TypeAlias = Sequence[Tensor | None]

# Each of these three is a NamedTuple.
InputsT = TypeVar("InputsT", bound=tuple[Any, ...])
OptionsT = TypeVar("OptionsT", bound=tuple[Any, ...])
SavedT = TypeVar("SavedT", bound=tuple[Tensor | None, ...])


class Op:
    """A public function that runs kernels, with what `fastctc check` and the tests need to try it.

    Args:
        function: the public function.
        plain: the same function in plain PyTorch, if there is one. It is the reference for the
            results, and the peer for speed.
    """

    # The names of the arguments that get gradients.
    differentiable: ClassVar[tuple[str, ...]] = ()
    # Sizes for `example`. The first are tiny, and the others are usual in training.
    sizes: ClassVar[Sequence[dict[str, int]]]
    # Whether values between its steps may be in half precision, which widens the tolerance.
    rounds_inside: ClassVar[bool] = False

    def __init__(
        self, function: Callable[..., Any], plain: Callable[..., Any] | None = None
    ) -> None:
        self.name = function.__name__
        self.function = function
        self.signature = inspect.signature(function)
        self.plain = plain

    def example(self, make: Maker, *sizes: int) -> Arguments:
        """Arguments for the function, with some padding or masked tokens."""
        raise NotImplementedError


class AutogradOp(Op, Generic[InputsT, OptionsT, SavedT]):
    """An op with a forward and a backward pass of its own. Its function is marked with `entry`."""

    # The tensors that forward takes. Those of `differentiable` come first and in its order, where
    # "" stands for one that this op never has. None of the others may require a gradient: the
    # function refuses one that does, with `as_constant`. It may nest other NamedTuples, as long as
    # no name comes twice among all the fields of the inputs and options.
    inputs_type: type[InputsT]
    # The numbers, strings and dtypes that both passes take. It may nest others too.
    options_type: type[OptionsT]
    # The tensors that forward keeps for backward.
    saved_type: type[SavedT]
    # Those among them that only save backward some work, and that it overwrites. Their shapes may
    # depend on values, so a traced call leaves them out.
    shortcuts: ClassVar[tuple[str, ...]] = ()

    function_name: ClassVar[str]  # of its class in `fastctc.autograd`
    results: ClassVar[int] = 1  # how many results have a gradient
    constants: ClassVar[int] = 0  # how many follow those, and have none

    # A function may choose a second op, which gives other results. That op names the argument that
    # chooses it, and what it adds to the function's name in `torch.ops.fastctc`.
    chosen_by: ClassVar[str] = ""
    name_suffix: ClassVar[str] = ""

    plain: Callable[..., Any]

    def forward(
        self, backend: Backend, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        """The results, which are new tensors, and what backward needs, which may be inputs too."""
        raise NotImplementedError

    def backward(
        self,
        backend: Backend,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        """A gradient or None for each of `differentiable`.

        `upstream` has the gradient by each result. An op with several results gets None for those
        that were not used. The saved tensors may have any strides, and may be changed only if
        `may_overwrite`.
        """
        raise NotImplementedError

    def differentiable_tensors(self, inputs: InputsT) -> Tensors:
        """Those that `differentiable` names. An op overrides this if its inputs nest them."""
        return inputs[: len(self.differentiable)]

    def without_shortcuts(self, saved: SavedT) -> SavedT:
        if not self.shortcuts:
            return saved
        named: Any = saved
        shorter: SavedT = named._replace(**dict.fromkeys(self.shortcuts))
        return shorter

    def public_results(self, results: Tensors, options: OptionsT) -> object:
        """What the function returns, if forward gives several tensors."""
        return tuple(results)

    def forward_shapes(
        self, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        """`forward` for tracing, where tensors have no values."""
        return self.forward(SHAPES_ONLY, inputs, options, needs)

    def backward_shapes(
        self, saved: SavedT, options: OptionsT, needs: Needs, upstream: Sequence[Tensor]
    ) -> Tensors:
        return self.backward(SHAPES_ONLY, saved, options, needs, upstream, may_overwrite=False)

    def forward_flops(
        self, backend: Backend, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> int:
        """Of its matrix products and convolutions, for torch's `FlopCounterMode`."""
        return 0

    def backward_flops(
        self,
        backend: Backend,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> int:
        return 0


# Every op, by the name of its public function.
TABLE: dict[str, Op] = {}


def add_to_table(op: Op) -> None:
    if op.name in TABLE:
        raise ValueError(f"there is already an op called {op.name}")
    TABLE[op.name] = op
