"""A GPU's two backends as one, which has their kernels checked and falls back if one fails."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastctc._verify import check, gate
from fastctc._verify.gate import KernelError
from fastctc.backends import reference
from fastctc.backends.availability import load
from fastctc.backends.base import COMPOSITES, KERNELS, Backend
from fastctc.backends.choice import Exclusion, Exclusions, best, choose, give_up, given_up


class _Chosen(NamedTuple):
    name: str
    backend: Backend


class GpuBackends(Backend):
    """Gives each primitive to the first of a GPU's backends that declares it.

    Kernels are loaded and checked at their first launch, so the automatic choice may change in the
    middle of a run. `named` is the backend that the user has asked for, if any.
    """

    def __init__(self, op: str, device: torch.device, named: str | None) -> None:
        self._op = op
        self._device = device
        self._named = named
        self._chosen: dict[tuple[str, Exclusions], _Chosen] = {}
        for primitive in (*KERNELS, *COMPOSITES):
            setattr(self, primitive, functools.partial(self._run, primitive))

    def _run(self, primitive: str, *arguments: object) -> object:
        # Nearly always nothing has been given up, which saves hashing the device.
        exclusions = given_up.get(self._device, ()) if given_up else ()
        chosen = self._chosen.get((primitive, exclusions)) or self._choose(primitive, exclusions)
        function: Callable[..., object] = getattr(chosen.backend, primitive)
        try:
            return function(*arguments)
        except gate.Unchecked as unchecked:
            variant = unchecked.variant
            has_work = unchecked.has_work
        except KernelError as error:
            self._give_up(chosen.name, error)
            return self._run(primitive, *arguments)

        call = check.Call(
            op=self._op,
            primitive=primitive,
            function=function,
            reference=getattr(reference.backend, primitive),
            arguments=arguments,
        )
        try:
            is_decided = check.check(call, variant, has_work)
        except KernelError as error:
            self._give_up(chosen.name, error)
            return self._run(primitive, *arguments)
        if is_decided:
            return self._run(primitive, *arguments)
        with gate.opened():  # There was no memory for the check, so a later call tries again.
            return self._run(primitive, *arguments)

    def _choose(self, primitive: str, exclusions: Exclusions) -> _Chosen:
        name = self._name_for(primitive, exclusions)
        return self._chosen.setdefault((primitive, exclusions), _Chosen(name, load(name)))

    def _name_for(self, primitive: str, exclusions: Exclusions) -> str:
        """Triton has every primitive, but CUDA C++ need not."""
        if hasattr(load("cuda"), primitive):
            return self._named or best(self._device, exclusions)
        if self._named:
            return choose("triton", self._device, torch.float32)
        lacking = Exclusion("cuda", f"it lacks kernels for {self._op}")
        return best(self._device, (*exclusions, lacking))

    def _give_up(self, name: str, cause: KernelError) -> None:
        """A backend that was asked for by name is never replaced."""
        if self._named:
            raise cause
        give_up(name, self._device, str(cause))
