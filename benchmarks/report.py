"""Records to a Markdown table."""

import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.case import MINIFLOW, Case, Side
from benchmarks.worker import Record

TOLERANCE = 1e-3  # relative to the norm of a result


def sides_of(cases: list[Case]) -> list[Side]:
    return list(dict.fromkeys(side for case in cases for side in case.forms))


def table(cases: list[Case], records: list[Record]) -> str:
    """A row a case, then summaries. Ratio is the best rival's figure, or the limit, over miniflow's."""
    slowest_first = sorted((record for record in records if "value" in record), key=lambda r: -r["value"])
    best = {(record["case"], record["side"]): record for record in slowest_first}
    sides = [side for side in sides_of(cases) if any((case.name, side.name) in best for case in cases)]
    goal_title = "Limit" if any(case.limit for case in cases) else "Best peer"
    rows = [
        ["Case", *(side.name for side in sides), goal_title, "Ratio"],
        [":--", *["--:"] * len(sides), ":--", "--:"],
    ]
    ratios: dict[str, dict[str, float]] = {f"the {goal_title.lower()}": {}}
    to_goal = ratios[f"the {goal_title.lower()}"]
    for case in cases:
        found = {side: best[case.name, side.name] for side in sides if (case.name, side.name) in best}
        rivals = [(r["value"], f"{side.name}, {r['form']}") for side, r in found.items() if side.rival]
        goal, label = (
            (case.limit, case.measure.show(case.limit)) if case.limit else min(rivals, default=(0, ""))
        )
        if ours := found.get(MINIFLOW, {}).get("value"):
            if goal:
                to_goal[case.name] = goal / ours
            for side in (side for side in found if side != MINIFLOW and not side.rival):
                ratios.setdefault(side.name, {})[case.name] = found[side]["value"] / ours
        figures = [case.measure.show(found[side]["value"]) if side in found else "" for side in sides]
        rows.append(
            [case.name, *figures, label, f"{to_goal[case.name]:.2f}x" if case.name in to_goal else ""]
        )
    summaries = [_summary(against, by_case) for against, by_case in ratios.items() if by_case]
    return "\n".join([*_aligned(rows), "", *summaries]).rstrip()


def _summary(against: str, ratios: dict[str, float]) -> str:
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    return f"- Against {against}: geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})."


def _aligned(rows: list[list[str]]) -> list[str]:
    pads = [str.ljust if rule.startswith(":") else str.rjust for rule in rows[1]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "| " + " | ".join(pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True)) + " |"
        for row in rows
    ]


def faults(records: list[Record]) -> Iterator[str]:
    """Forms that failed, or whose results differ from those of the first form of their case."""
    references: dict[str, Record] = {}
    for record in records:
        if "error" in record:
            yield f"{record['case']}: {_who(record)} failed: {record['error']}"
        elif record["results"]:
            reference = references.setdefault(record["case"], record)
            if not _agree(np.array(record["results"]), np.array(reference["results"])):
                yield f"{record['case']}: {_who(record)} disagrees with {_who(reference)}"


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(np.all(abs(a - b) <= TOLERANCE * b[:, :1]))


def _who(record: Record) -> str:
    return f"{record['side']} ({record['form']}, {record['malloc']} malloc)"
