"""An op is described once: by a function that checks its arguments, and a subclass of `Op`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastctc._core import internals
from fastctc._core.examples import Maker
from fastctc._core.functions import functions_of
from fastctc._core.registered import Registered
from fastctc.backends import current, requested_backend
from fastctc.backends.base import SHAPES_ONLY, Backend

__all__ = ["SHAPES_ONLY", "TABLE", "Backend", "Maker", "Needs", "Op", "Tensors", "entry"]

Needs: TypeAlias = Sequence[bool]  # whether each differentiable input needs its gradient
Tensors: TypeAlias = Sequence[Tensor | None]
_P = ParamSpec("_P")
_R = TypeVar("_R")

TABLE: dict[str, "Op"] = {}  # every op, by the name of its public function


def entry(returns: type[_R]) -> Callable[[Callable[_P, Any]], Callable[_P, _R]]:
    """Makes a public function of one that only checks types and shapes, and returns the inputs and
    options for the op of its name. If it returns anything but a pair, that is the result."""

    def decorate(check: Callable[_P, Any]) -> Callable[_P, _R]:
        name, check.__annotations__["return"] = check.__name__, returns

        @functools.wraps(check)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            op, checked = TABLE[name], check(*args, **kwargs)
            if type(checked) is not tuple:
                return checked
            inputs, options = checked
            if kwargs and kwargs.get("return_stats"):
                op = op.with_stats
            if not internals.is_plain((*args, *kwargs.values()) if kwargs else args):
                if not is_dynamo_compiling() and isinstance(inputs[0], internals.PutOff):
                    _, *others = op.signature.bind(*args, **kwargs).arguments.items()
                    return inputs[0].run_loss(name, dict(others))
                if internals.is_jit_tracing():  # it records a Function, and so repeats its checks
                    bound = op.signature.bind(*args, **kwargs)
                    bound.apply_defaults()
                    results = internals.bare_apply(op.Traced)(*bound.arguments.values())
                    return op.public(results, options) if op.constants else results
                results = op.registered.call(requested_backend(), inputs, options)
            else:
                flat = inputs[0] + inputs[1:] if op.nests_first else inputs
                requested, backend = current(name, flat[0])
                if torch.is_grad_enabled():
                    results = op.apply((requested, backend, inputs, options), *flat[: op.count])
                    return op.public(results, options) if op.constants else results
                results, _ = op.forward(backend, inputs, options, (False,) * op.count)
            return results[0] if op.outputs == 1 else op.public(results, options)

        # Tracebacks show the op's name, and torch.compile counts each op's graphs apart.
        call.__code__ = call.__code__.replace(co_name=name)  # type: ignore[attr-defined]
        return call

    return decorate


class Op:
    """`types` are three NamedTuples: the tensors that forward takes, the options that both
    directions take, and the tensors that backward takes. The first two may nest others."""

    types: ClassVar[tuple[Any, Any, Any]]
    # The arguments that the first tensors are, which get gradients. "" is for one that is absent.
    differentiable: ClassVar[tuple[str, ...]]
    results: ClassVar[int] = 1
    constants: ClassVar[int] = 0  # further results, which have no gradient
    with_stats: "Op"  # the op that runs in its place for `return_stats=True`

    sizes: ClassVar[Sequence[dict[str, int]]]  # for `example`: tiny ones, and then usual ones
    rounds_inside: ClassVar[bool] = False  # whether its inner values may be in half precision

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        """Arguments for the function, with some padding or masked tokens."""
        raise NotImplementedError

    def forward(self, backend: Backend, t: Any, o: Any, needs: Needs) -> tuple[Tensors, Any]:
        """The results, and what backward needs. Both are new tensors, or inputs if saved."""
        raise NotImplementedError

    def backward(
        self, backend: Backend, s: Any, o: Any, needs: Needs, upstream: Any, owned: bool
    ) -> Tensors:
        """`upstream` has an entry for each result, of which some but not all may be None. The saved
        tensors may have any strides, and may be overwritten only if `owned`."""
        raise NotImplementedError

    def public(self, results: Any, o: Any) -> Any:
        """What the function returns, if forward gives several tensors."""
        return tuple(results)

    def forward_shapes(self, t: Any, o: Any, needs: Needs) -> tuple[Tensors, Any]:
        """For tracing, when tensors have no values."""
        return self.forward(SHAPES_ONLY, t, o, needs)

    def backward_shapes(self, s: Any, o: Any, needs: Needs, upstream: Any) -> Tensors:
        return self.backward(SHAPES_ONLY, s, o, needs, upstream, False)

    def flops(self, backend: Backend, t: Any, o: Any, needs: Needs, upstream: Any) -> int:
        """Of forward's products and convolutions, or with `upstream`, of backward's."""
        return 0

    def __init_subclass__(cls, of: Any = None, plain: Any = None, named: str = "") -> None:
        """Registers the op `of` a function that is marked `entry`. `plain` is that function in
        plain PyTorch, its reference and peer. fastctc.autograd has it as `{named}Function`.
        A subclass of a registered op, `of` the same function, becomes its `with_stats`."""
        super().__init_subclass__()
        if of is not None and (first := TABLE.get(of.__name__)):
            first.with_stats = cls(f"{first.name}_with_stats", of, first.plain, first.function_name)
        elif of is not None:
            TABLE[of.__name__] = cls(of.__name__, of, plain, f"{named}Function")

    def __init__(self, name: str, function: Any, plain: Any, function_name: str) -> None:
        self.name, self.function, self.check = name, function, inspect.unwrap(function)
        self.outputs = self.results + self.constants
        self.plain, self.function_name, self.count = plain, function_name, len(self.differentiable)
        self.signature = inspect.signature(function)
        self.nests_first = next(iter(self.types[0].__annotations__.values())) is not Tensor
        self.registered = Registered(self)
        self.Function, self.Traced, self.apply = functions_of(self)
