"""The decorator that makes an op's public function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from fastctc._core.checks import IsDTensorError
from fastctc._core.routes import Call
from fastctc._torch.watchers import is_plain

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_OnDTensors = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], object]


def entry(
    returns: type[_Result], on_dtensors: _OnDTensors | None = None
) -> Callable[[Callable[_Parameters, Call | Tensor]], Callable[_Parameters, _Result]]:
    """Makes a public function, which returns a `returns`, of one that only checks its arguments.

    That one looks at types and shapes, and ends with `routes.call_with(inputs, options)`. For a
    case that has no kernel, it may compute the result in plain PyTorch and return that instead.

    If it refuses a DTensor, `on_dtensors` gets it and its arguments, and returns the result or
    NotImplemented. So other calls spend no time on looking for one.
    """

    def decorate(check: Callable[_Parameters, Call | Tensor]) -> Callable[_Parameters, _Result]:
        check.__annotations__["return"] = returns  # for `help` and `inspect`

        @functools.wraps(check)
        def function(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
            try:
                call = check(*args, **kwargs)
            except IsDTensorError as error:
                refusal = str(error)
                call = None
            if call is None:
                result = on_dtensors(check, args, kwargs) if on_dtensors else NotImplemented
                if result is NotImplemented:
                    raise TypeError(refusal)
                return result
            if type(call) is not tuple:
                return call
            routes, inputs, options = call
            if is_plain((*args, *kwargs.values()) if kwargs else args):
                return routes.run_directly(inputs, options)
            return routes.run_watched(inputs, options, args, kwargs)

        # Tracebacks show the op's name, and torch.compile counts each op's graphs apart.
        code = function.__code__  # type: ignore[attr-defined]
        function.__code__ = code.replace(co_name=check.__name__)  # type: ignore[attr-defined]
        return function

    return decorate
