"""The one place where a Triton kernel is started.

Triton's Python launcher takes longer than most of these kernels run. So it only makes the first
launch of each variant, and csrc/bindings/direct_launch.h makes the later ones. Only that first
launch asks whether the variant has been checked, so the check costs the others nothing.
"""

import contextlib
import copy
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, TypeAlias

import torch
import triton
from torch import Tensor
from triton import JITFunction, knobs
from triton.compiler import CompiledKernel

from fastctc._torch.devices import is_out_of_memory
from fastctc._torch.private import current_device, current_stream
from fastctc._verify import gate
from fastctc._verify.gate import KernelError

Grid: TypeAlias = tuple[int, ...]
Arguments: TypeAlias = tuple[object, ...]  # tensors, numbers, None, and plain tuples of those
# A kernel's constants, and Triton's options such as `num_warps`.
Setting: TypeAlias = int | str | None
Settings: TypeAlias = dict[str, Setting]

# Triton reads this when a kernel is defined, so it is fixed once these modules are imported.
INTERPRETED = bool(knobs.runtime.interpret)
_MAX_VARIANTS = 4096


class _Variant(NamedTuple):
    """How to start a compiled kernel. `VariantField` in direct_launch.h has the same order."""

    function: Callable[..., None]  # takes a grid and a stream first
    leading_arguments: Arguments  # which follow those
    takes_one_tuple: bool  # whether the kernel's own arguments then come as one tuple
    constants: tuple[Setting, ...]  # the last of the kernel's own arguments
    # These two are only kept alive. A variant's key has the kernel's address, and Triton unloads
    # code that nothing refers to.
    kernel: JITFunction
    compiled: CompiledKernel


_variants: dict[bytes, _Variant] = {}


def triton_version() -> tuple[int, int]:
    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


# The shortcut is taken only where test_direct_launch.py has shown that it changes nothing.
_shortcut: ModuleType | None = None
if triton_version() <= (3, 9) and not torch.version.hip:
    with contextlib.suppress(ImportError):
        _shortcut = importlib.import_module("fastctc._cpu")


def launch(kernel: JITFunction, grid: Grid, *args: object, **settings: Setting) -> None:
    """Runs `kernel` on the device of its first argument, and on that device's current stream.
    With an empty grid, the kernel is only compiled and loaded. `settings` has its constants."""
    first: Tensor = args[0]  # type: ignore[assignment]
    if INTERPRETED:
        return _interpret(kernel, grid, first, args, settings)
    device = first.get_device()
    if device != current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, *args, **settings)
    has_started = _shortcut is not None and _shortcut.direct_launch(
        _variants, current_stream(device), grid, knobs, kernel, device, args, settings
    )
    if not has_started:
        _launch_and_remember(kernel, grid, device, args, settings)


def _launch_and_remember(
    kernel: JITFunction, grid: Grid, device: int, args: Arguments, settings: Settings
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
        _variants[key] = _variant_of(kernel, compiled, constants)


def _variant_of(
    kernel: JITFunction, compiled: CompiledKernel, constants: tuple[Setting, ...]
) -> _Variant:
    """Triton's `run` is Python around a C function, which we would rather call ourselves. Its
    arguments differ between releases, so a copy of `run` is watched as it makes a call."""
    run = compiled.run
    through_python = _Variant(
        function=run,
        leading_arguments=(compiled.function, compiled.packed_metadata, None, None, None),
        takes_one_tuple=False,
        constants=constants,
        kernel=kernel,
        compiled=compiled,
    )
    scratch_sizes = (getattr(run, f"{kind}_scratch_size", 1) for kind in ("global", "profile"))
    if any(scratch_sizes) or getattr(run, "gsan_enabled", False):
        return through_python  # which then has more to do in each call

    grid_and_stream = [2, 3, 4, 5]
    marker = object()  # for the kernel's own arguments
    seen: list[object] = []
    watched = copy.copy(run)
    watched.launch = lambda *arguments: seen.extend(arguments)
    watched(*grid_and_stream, *through_python.leading_arguments, marker)
    if seen[:4] != grid_and_stream or seen[-1] not in (marker, (marker,)):
        return through_python
    return through_python._replace(
        function=run.launch,
        leading_arguments=tuple(seen[4:-1]),
        takes_one_tuple=seen[-1] is not marker,
    )


def _interpret(
    kernel: JITFunction, grid: Grid, first: Tensor, args: Arguments, settings: Settings
) -> None:
    if first.is_cuda:
        dtypes = [getattr(argument, "dtype", argument is None) for argument in args]
        variant = f"{kernel.__name__}, interpreted, {dtypes} {settings}"
        gate.admit(first.get_device(), "triton", variant, 0 not in grid)
    if 0 not in grid:
        import numpy

        with numpy.errstate(all="ignore"):  # masked lanes compute on anything
            kernel[grid](*args, **options_for(settings, rocm=False))


def options_for(settings: Settings, rocm: bool) -> Settings:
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
    if count <= low:
        return low
    if count > high:
        return high
    return 1 << (count - 1).bit_length()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
