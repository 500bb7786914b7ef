"""What `check_op` has checked, and what it has not."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Kernel(NamedTuple):
    type: str
    device: str
    dtype: str
    library: str = "plain"
    interpreted: bool = False  # on the interpreter, instead of on its device


@dataclass(repr=False)
class Report:
    type: str
    ran: list[Kernel] = field(default_factory=list)
    skipped: dict[Kernel, str] = field(default_factory=dict)  # with the reason
    tried: list[str] = field(default_factory=list)  # the variants that some sample ran in
    not_tried: dict[str, str] = field(default_factory=dict)  # the others, with the reason

    def note_variant(self, variant: str, refusal: str | None) -> None:
        if variant in self.tried:
            return
        if refusal:
            self.not_tried.setdefault(variant, refusal)
        else:
            self.tried.append(variant)
            self.not_tried.pop(variant, None)

    def __repr__(self) -> str:
        lines = [f"check_op({self.type}) passed"]
        for word, outcomes in (("ran", dict.fromkeys(self.ran, "")), ("skipped", self.skipped)):
            dtypes: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
            for kernel, reason in outcomes.items():
                library = "" if kernel.library == "plain" else f", library {kernel.library!r}"
                place = kernel.device + library + (", interpreted" if kernel.interpreted else "")
                dtypes[place, reason and f": {reason}"][kernel.type].append(kernel.dtype)
            for (place, reason), by_type in dtypes.items():
                kernels = ", ".join(f"{type} ({', '.join(names)})" for type, names in by_type.items())
                lines.append(f"  {word} {kernels} for {place}{reason}")
        if self.tried:
            lines.append(f"  also tried {', '.join(self.tried)}")
        lines += [f"  did not try {variant}: {reason}" for variant, reason in self.not_tried.items()]
        return "\n".join(lines)
