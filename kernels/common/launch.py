"""The one place where a Triton kernel is started.

Triton's Python launcher takes longer than most of these kernels run. So it only makes the first
launch of each variant, and csrc/direct_launch.h makes the later ones. Only that first launch asks
whether the variant has been checked, so the check costs the others nothing.
"""

import contextlib
import copy
import importlib
from typing import Any

import torch
import triton
from triton import knobs

from fastctc._torch.devices import is_out_of_memory
from fastctc._torch.private import current_device, current_stream
from fastctc._verify import gate
from fastctc.backends.base import KernelError

# Triton reads this when a kernel is defined, so it is fixed once these modules are imported.
INTERPRETED = bool(knobs.runtime.interpret)
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_MAX_VARIANTS = 4096
_variants: dict[bytes, tuple[Any, ...]] = {}

# The shortcut is taken only where test_direct_launch.py has shown that it changes nothing.
_shortcut: Any = None
if _VERSION <= (3, 9) and not torch.version.hip:
    with contextlib.suppress(ImportError):
        _shortcut = importlib.import_module("fastctc._cpu")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
    """Runs `kernel` on the device of its first argument, and on that device's current stream.
    With an empty grid, the kernel is only compiled and loaded. `settings` has its constants."""
    if INTERPRETED:
        return _interpret(kernel, grid, args, settings)
    device = args[0].get_device()
    if device != current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, *args, **settings)
    if _shortcut is None or not _shortcut.direct_launch(
        _variants, current_stream(device), grid, knobs, kernel, device, args, settings
    ):
        _launch_and_remember(kernel, grid, device, args, settings)


def _launch_and_remember(
    kernel: Any, grid: tuple[int, ...], device: int, args: Any, settings: dict[str, Any]
) -> None:
    options = options_for(settings, rocm=bool(torch.version.hip))
    try:
        compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        start = compiled[(*grid, 1, 1)]  # which loads it
    except Exception as error:  # Triton raises all kinds
        if not _is_unloadable(error):
            raise
        cause = f"{type(error).__name__}: {str(error).strip()[-500:]}"
        raise KernelError(f"Triton cannot compile or load {kernel.__name__} ({cause})") from error
    is_trusted = gate.admit(device, "triton", f"{kernel.__name__} {compiled.hash}", 0 not in grid)
    constants = tuple(settings[name] for name in kernel.arg_names[len(args) :])
    start(*args, *constants)
    if not is_trusted or _shortcut is None:
        return
    if key := _shortcut.launch_key(knobs, kernel, device, args, settings):
        if len(_variants) >= _MAX_VARIANTS:
            _variants.clear()
        # The key has the kernel's address, and Triton unloads a variant that nothing refers to.
        _variants[key] = *_inner_call(compiled), constants, kernel, compiled


def _inner_call(compiled: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """What to call with a grid and a stream, the arguments that follow, and whether the kernel's
    own then come as one tuple. Triton's `run` is Python around a C function, whose arguments differ
    between releases. So a copy of it is watched as it makes a call."""
    run, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    needs = (getattr(run, f"{kind}_scratch_size", 1) for kind in ("global", "profile"))
    if not (any(needs) or getattr(run, "gsan_enabled", False)):  # else each call does more
        seen: list[Any] = []
        watched, marker = copy.copy(run), object()
        watched.launch = lambda *arguments: seen.extend(arguments)
        watched(2, 3, 4, 5, *handles, marker)
        if seen[:4] == [2, 3, 4, 5] and seen[-1] in (marker, (marker,)):
            return run.launch, tuple(seen[4:-1]), seen[-1] is not marker
    return run, handles, False


def _interpret(kernel: Any, grid: tuple[int, ...], args: Any, settings: dict[str, Any]) -> None:
    if args[0].is_cuda:
        dtypes = [getattr(argument, "dtype", argument is None) for argument in args]
        variant = f"{kernel.__name__}, interpreted, {dtypes} {settings}"
        gate.admit(args[0].get_device(), "triton", variant, 0 not in grid)
    if 0 not in grid:
        import numpy

        with numpy.errstate(all="ignore"):  # masked lanes compute on anything
            kernel[grid](*args, **options_for(settings, rocm=False))


def options_for(settings: dict[str, Any], rocm: bool) -> dict[str, Any]:
    """The keywords of a launch."""
    options = settings | {"enable_fp_fusion": True}  # which Triton 3.10 no longer assumes
    if rocm:
        options.pop("maxnreg", None)  # there is no such option
    return options


def _is_unloadable(error: Exception) -> bool:
    """Whether the kernel is the cause of an error in compiling or loading it."""
    if is_out_of_memory(error) or torch.cuda.is_current_stream_capturing():
        return False
    torch.cuda.synchronize()  # raises an earlier kernel's fault, after which nothing loads
    return True


def block_size(count: int, low: int, high: int) -> int:
    """The power of two that covers `count`, kept between the powers of two `low` and `high`."""
    return low if count <= low else high if count > high else 1 << (count - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
