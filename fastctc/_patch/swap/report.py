"""What `patch` returns."""

from dataclasses import dataclass, field

from fastctc._patch.swap.usage import Usage

_MOST_NAMES = 3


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
    calls: dict[str, Usage] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        title = f"fastctc swapped {len(self.swapped)} modules and left {len(self.left)}"
        return "\n".join([title, *_lines("swapped", self.swapped), *_lines("left", self.left)])


def _lines(verb: str, texts: dict[str, str]) -> list[str]:
    """One for each text, with the modules that share it."""
    names_by_text: dict[str, list[str]] = {}
    for name, text in texts.items():
        names_by_text.setdefault(text, []).append(name or "(the model)")
    lines = []
    for text, names in names_by_text.items():
        listed = ", ".join(names[:_MOST_NAMES])
        if len(names) > _MOST_NAMES:
            listed += f" and {len(names) - _MOST_NAMES} more"
        lines.append(f"  {verb} {listed}: {text}")
    return lines
