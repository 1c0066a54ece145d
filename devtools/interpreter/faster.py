"""Halves the time of Triton's interpreter, by leaving out work whose result it never uses."""

import dataclasses
from collections.abc import Callable


def install() -> None:
    _skip_overflow_checks()
    _patch_the_language_once_a_launch()


def _skip_overflow_checks() -> None:
    """It repeats each integer operation in 64 bits, for an assertion that only debugging uses."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once_a_launch() -> None:
    """It patches the language anew for each call of a helper."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched: dict[str, object] = {}

    def patch_once(function: Callable[..., object]) -> object:
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def fresh_launch(*args: object, **kwargs: object) -> object:
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = fresh_launch
