"""The table of opcodes, which the modules beside this one fill."""

from collections.abc import Callable
from typing import TypeAlias

Modifiers: TypeAlias = tuple[str, ...]
Effect: TypeAlias = Callable[..., None]  # takes the threads, the modifiers and then the operands
OPCODES: dict[str, tuple[Effect, frozenset[str]]] = {}


def opcode(names: str, modifiers: str = "") -> Callable[[Effect], Effect]:
    """Declares what these opcodes do, and all of the modifiers that this allows for."""

    def declare(effect: Effect) -> Effect:
        OPCODES.update(dict.fromkeys(names.split(), (effect, frozenset(modifiers.split()))))
        return effect

    return declare
