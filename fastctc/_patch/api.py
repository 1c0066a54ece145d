"""The public functions."""

import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from fastctc._patch.libraries import composer
from fastctc._patch.libraries import heads as output_layers
from fastctc._patch.libraries.conformer import module as conformer
from fastctc._patch.libraries.torch import modules as torch_modules
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap import base as swap
from fastctc._patch.swap import usage
from fastctc._patch.swap.base import Choice

if TYPE_CHECKING:
    from transformers import Trainer


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names of `named_modules`, where the model itself is `""`.

    For a trainer, its reference model's names begin with `ref_model`, and its own with `trainer`.

    Attributes:
        swapped: what each swapped module now runs.
        left: why each module that came close was left.
        calls: for each swapped module, `ran`, how often its op has run so far, and `declined`, why
            it last ran its own code instead, or None. Calls in compiled graphs are not counted.
    """

    swapped: dict[str, str]
    left: dict[str, str]
    calls: dict[str, Any] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        lines = [f"fastctc swapped {len(self.swapped)} modules and left {len(self.left)}"]
        for verb, entries in (("swapped", self.swapped), ("left", self.left)):
            for text in dict.fromkeys(entries.values()):
                names = [name or "(the model)" for name in entries if entries[name] == text]
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                lines.append(f"  {verb} {', '.join(names[:3])}{more}: {text}")
        return "\n".join(lines)


def patch(model: "nn.Module | Trainer", *, heads: Iterable[str] | str = ()) -> PatchReport:
    """Swaps fastctc's ops into this one model, in place. Parameters and state-dict keys stay.

    It knows torch's losses and depthwise convolutions, transformers' models with a language or CTC
    head, the convolutions of Conformers and of hybrid language models, and ESPnet's losses, gating
    unit and self-conditioning. What it cannot match it leaves and reports, and it warns if that is
    everything.

    Args:
        model: a module, or a trainer of transformers or TRL. Beside a trainer's models, this serves
            its label smoothing, its evaluation of the loss, weights and TRL's head.
        heads: the names of more modules whose logits go to a cross-entropy or CTC loss. Those of
            transformers' models, and any `lm_head`, `ctc_head` or `ctc_lin`, are found anyway.
    """
    heads = [heads] if isinstance(heads, str) else list(heads)
    if _is_trainer(model):
        report = _patch_trainer(model, heads)
    else:
        report = _patch_model(model, heads)
        for module in filter(trl_forward.find, model.modules()):
            if isinstance(module, swap.Swap) and not trl_forward.is_served(module):
                trl_forward.install(module)
    if not report.swapped:
        details = f"\n{report}" if report.left else ""
        message = f"fastctc.patch found nothing to swap in {type(model).__name__}{details}"
        warnings.warn(message, stacklevel=2)
    return report


def _patch_trainer(given: Any, heads: list[str]) -> PatchReport:
    from fastctc._patch.libraries.transformers.trainer import trainer

    trainer.refuse_packed_weights(given)
    report = PatchReport({}, {})
    for prefix, model in trainer.models_of(given).items():
        part = _patch_model(model, [] if prefix else heads, trainer.choices(given, model))
        for kind, entries in vars(part).items():
            vars(report)[kind] |= {f"{prefix}.{name}".strip("."): entries[name] for name in entries}
    trainer.apply(given, heads, report)
    return report


def _patch_model(model: nn.Module, heads: list[str], first: Iterable[Choice] = ()) -> PatchReport:
    names = {module: name for name, module in model.named_modules()}
    choices = {choice.module: choice for choice in first}
    for name in heads:
        try:
            choices |= {c.module: c for c in output_layers.choices(model.get_submodule(name))}
        except AttributeError as error:
            raise ValueError(f"heads names {name!r}, which the model lacks: {error}") from None
    rules = _rules()
    for module in names:  # parents come first, and decide for the children that they work with
        for rule in rules:
            for choice in rule(module):
                choices.setdefault(choice.module, choice)

    report, swapped = PatchReport({}, {}), {}
    for module, name in names.items():
        _, chosen, guard = choices.get(module, Choice(module, None))
        if chosen is None:
            if module in choices:  # an earlier call may have swapped it
                swap.undo(module)
            continue
        if isinstance(chosen, str):
            swap.undo(module)  # it may have changed since an earlier call
            if guard is not None:
                swap.apply(module, guard)
            report.left[name] = chosen
        else:
            swap.apply(module, chosen)
            report.swapped[name], report.calls[name] = chosen.what, usage.usage(module)
            swapped[name] = module
    for module in swapped.values():
        module._fastctc_patched()
    usage.Review(model, swapped)
    composer.follow_columns()
    return report


def unpatch(model: "nn.Module | Trainer") -> None:
    """Undoes `patch`."""
    models = [model]
    if _is_trainer(model):
        from fastctc._patch.libraries.transformers.trainer import trainer

        trainer.undo(model)
        models = list(trainer.models_of(model).values())
    swapped = [part for each in models for part in each.modules() if isinstance(part, swap.Swap)]
    for module in swapped:
        trl_forward.restore(module)
        swap.undo(module)


def _is_trainer(model: object) -> bool:
    if isinstance(model, nn.Module):
        return False
    if not isinstance(model, getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        raise TypeError(
            f"model must be an nn.Module or a Trainer of transformers, not {type(model).__name__}"
        )
    return True


def _rules() -> list[Callable[[nn.Module], Iterable[Choice]]]:
    """A library that has not been imported has no modules in the model."""
    rules: list[Callable[[nn.Module], Iterable[Choice]]] = []
    if "transformers.modeling_utils" in sys.modules:
        from fastctc._patch.libraries.transformers import library as transformers_models
        from fastctc._patch.libraries.transformers.hybrid import mixer as hybrid_lm

        rules += [transformers_models.choose, hybrid_lm.choose]
    if "espnet2" in sys.modules:
        from fastctc._patch.libraries.espnet import attention as espnet_attention
        from fastctc._patch.libraries.espnet import ctc as espnet_ctc
        from fastctc._patch.libraries.espnet import gating as espnet_conv

        rules += [espnet_ctc.choose, espnet_conv.choose, espnet_conv.choose_merge]
        rules += [espnet_attention.choose]
    return [*rules, conformer.Rule(), output_layers.choose, torch_modules.choose]
