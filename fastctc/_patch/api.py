"""The public functions."""

import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from fastctc._patch import swap, torch_modules
from fastctc._patch.swap import Choice
from fastctc._patch.swap import restore_swap as restore_swap


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names of `named_modules`, where the model itself is `""`.

    Attributes:
        swapped: what each swapped module now runs.
        left: why each module that came close was left.
    """

    swapped: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = [f"fastctc swapped {len(self.swapped)} modules and left {len(self.left)}"]
        for verb, entries in (("swapped", self.swapped), ("left", self.left)):
            for text in dict.fromkeys(entries.values()):
                names = [name or "(the model)" for name in entries if entries[name] == text]
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                lines.append(f"  {verb} {', '.join(names[:3])}{more}: {text}")
        return "\n".join(lines)


def patch(model: nn.Module) -> PatchReport:
    """Swaps fastctc's ops into this one model, in place. Parameters and state-dict keys stay.

    It knows torch's losses and depthwise convolutions, transformers' CTC models and causal language
    models, and ESPnet's CTC, gating unit and OWSM-CTC. What it cannot match it leaves and reports,
    and it warns if that is everything.
    """
    names = {module: name for name, module in _checked(model).named_modules()}
    outcomes: dict[nn.Module, type[swap.Swap] | str | None] = {}
    rules = _rules()
    for module in names:  # parents come first, and decide for the children that they work with
        for rule in rules:
            for part, outcome in rule(module):
                outcomes.setdefault(part, outcome)

    report = PatchReport({}, {})
    for module, name in names.items():
        if (chosen := outcomes.get(module)) is None:
            continue
        if isinstance(chosen, str):
            report.left[name] = chosen
        else:
            swap.apply(module, chosen)
            report.swapped[name] = chosen.what
    if not report.swapped:
        details = f"\n{report}" if report.left else ""
        message = f"fastctc.patch found nothing to swap in {type(model).__name__}{details}"
        warnings.warn(message, stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    for module in _checked(model).modules():
        swap.undo(module)


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return model


def _rules() -> list[Callable[[nn.Module], Iterable[Choice]]]:
    """A library that has not been imported has no modules in the model."""
    rules: list[Callable[[nn.Module], Iterable[Choice]]] = []
    if "transformers.modeling_utils" in sys.modules:
        from fastctc._patch import causal_lm, transformers_ctc

        rules += [transformers_ctc.choose, causal_lm.choose]
    if "espnet2" in sys.modules:
        from fastctc._patch import espnet_conv, espnet_ctc

        rules += [espnet_ctc.choose, espnet_conv.choose, espnet_conv.choose_merge]
    return [*rules, torch_modules.choose]


# For pickles, as `_pickles.publish` does for what is imported with the package.
PatchReport.__module__ = patch.__module__ = unpatch.__module__ = "fastctc"
