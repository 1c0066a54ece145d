"""`patch`, `unpatch`, and the list of libraries whose modules they know."""

import pkgutil
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.report import PatchReport
from fastctc._patch.swap.review import begin_review
from fastctc._patch.swap.swapped import Swapped, undo
from fastctc._patch.swap.usage import usage_of

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["PatchReport", "patch", "unpatch"]


class _Listed(NamedTuple):
    path: str  # of a `Library`, in `fastctc._patch.libraries`
    # It is used only once this has been imported. Until then, a model can have no part from there.
    needs: str = "torch"
    only_for_trainers: bool = False


# Where two libraries choose for one module, the earlier one's choice holds.
_LIBRARIES = (
    _Listed("heads:NamedHeads"),
    _Listed(
        "transformers.trainer.library:Trainers",
        needs="transformers.trainer",
        only_for_trainers=True,
    ),
    _Listed("trl.library:Trl", needs="transformers.modeling_utils"),
    _Listed("transformers.transducer.library:Transducers", needs="transformers.modeling_utils"),
    _Listed("transformers.library:Transformers", needs="transformers.modeling_utils"),
    _Listed("transformers.hybrid.library:HybridModels", needs="transformers.modeling_utils"),
    _Listed("espnet.library:Espnet", needs="espnet2"),
    _Listed("transducer.library:Transducers"),
    _Listed("conformer.library:Conformers"),
    _Listed("subsampling.library:Subsamplings"),
    _Listed("heads:UsualHeads"),
    _Listed("torch.library:Torch"),
    _Listed("composer:Composer", needs="composer.models.huggingface"),
)


def patch(model: "nn.Module | Trainer", *, heads: Iterable[str] | str = ()) -> PatchReport:
    """Swaps fastctc's ops into this one model, in place. Parameters and state-dict keys stay.

    It knows torch's losses and depthwise convolutions, transformers' models with a language or CTC
    head, transducers' joiners and losses, the convolutions of Conformers and of hybrid language
    models, FastConformers' subsampling, and ESPnet's losses, gating unit and self-conditioning.
    What it cannot match it leaves and reports, and it warns if that is everything.

    Args:
        model: a module, or a trainer of transformers or TRL. Beside a trainer's models, this serves
            its label smoothing, its evaluation of the loss, weights and TRL's head.
        heads: the names of more modules whose logits go to a cross-entropy or CTC loss. Those of
            transformers' models, and any `lm_head`, `ctc_head` or `ctc_lin`, are found anyway.
    """
    libraries = _libraries(model, [heads] if isinstance(heads, str) else list(heads))
    report = PatchReport({}, {})
    for name, each in _models(model, libraries).items():
        _carry_out(_choices(name, each, libraries), name, each, report)
    for library in libraries:
        library.finish(report)

    if not report.swapped:
        message = f"fastctc.patch found nothing to swap in {type(model).__name__}"
        if report.left:
            message += f"\n{report}"
        warnings.warn(message, stacklevel=2)
    return report


def unpatch(model: "nn.Module | Trainer") -> None:
    """Undoes `patch`."""
    libraries = _libraries(model, heads=[])
    models = _models(model, libraries).values()
    for library in libraries:
        library.undo(models)
    for each in models:
        for module in each.modules():
            undo(module)


def _libraries(target: object, heads: list[str]) -> list[Library]:
    libraries = []
    for listed in _LIBRARIES:
        if listed.only_for_trainers and isinstance(target, nn.Module):
            continue
        if listed.needs in sys.modules:
            cls = pkgutil.resolve_name(f"fastctc._patch.libraries.{listed.path}")
            libraries.append(cls(target, heads))
    return libraries


def _models(target: object, libraries: list[Library]) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {"": target}
    for library in libraries:
        if models := library.models():
            return models
    raise TypeError(
        f"model must be an nn.Module or a Trainer of transformers, not {type(target).__name__}"
    )


def _choices(name: str, model: nn.Module, libraries: list[Library]) -> dict[nn.Module, Choice]:
    offered: list[Choice] = []
    for library in libraries:
        offered += library.choose_first(name, model)
    for module in model.modules():
        for library in libraries:
            offered += library.choose(module)

    choices: dict[nn.Module, Choice] = {}
    for choice in offered:
        choices.setdefault(choice.module, choice)
    return choices


def _carry_out(
    choices: dict[nn.Module, Choice], model_name: str, model: nn.Module, report: PatchReport
) -> None:
    swapped: dict[str, Swapped] = {}
    for name, module in list(model.named_modules()):
        if module not in choices:
            continue
        _, outcome, guard = choices[module]
        full_name = f"{model_name}.{name}".strip(".")
        if outcome is None:
            undo(module)  # an earlier call may have swapped it
        elif isinstance(outcome, str):
            undo(module)
            if guard is not None:
                guard.apply(module)
            report.left[full_name] = outcome
        else:
            outcome.apply(module)
            report.swapped[full_name] = outcome.description
            report.calls[full_name] = usage_of(module)
            swapped[name] = module

    for module in swapped.values():
        module._fastctc_swap.after_patch(module)
    begin_review(model, swapped)
