"""What `patch` tells its caller."""

import re
from collections import defaultdict
from dataclasses import dataclass, field


class FallbackWarning(UserWarning):
    """A patched module ran its own code for a call, since Hearth cannot do that call exactly."""


@dataclass
class PatchReport:
    """What `patch` changed, and what it left alone. Print it for a summary.

    Modules have their names from `named_modules`, where the model itself is "".
    """

    replaced: dict[str, str] = field(default_factory=dict)
    """What now runs in each module that was changed."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each of the others was left alone, for the kinds of module that a user might expect."""
    notes: list[str] = field(default_factory=list)
    """How the model's behaviour differs from before."""

    def __str__(self) -> str:
        if not self.replaced and not self.left:
            return "Nothing was replaced: the model has no PyG layer and no transformers model."
        lines = []
        for title, modules in ("Replaced", self.replaced), ("Left alone", self.left):
            lines += [f"{title}:", *_grouped(modules)] if modules else []
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def _grouped(modules: dict[str, str]) -> list[str]:
    """Modules that differ only in a layer's number share a line."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, text in modules.items():
        groups[re.sub(r"\b\d+\b", "*", name), text].append(name or "the model")
    return [
        f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {text}"
        for (pattern, text), names in groups.items()
    ]
