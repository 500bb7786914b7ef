"""The records of one or more runs to a Markdown table."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from benchmarks.case import MINIFLOW, Case, Side
from benchmarks.worker import Record

TOLERANCE = 1e-3  # relative to the norm of a result

Ratios = dict[str, float]  # of one run, by case


def sides_of(cases: list[Case]) -> list[Side]:
    return list(dict.fromkeys(side for case in cases for side in case.forms))


def best_of(records: Iterable[Record], case: Case, sides: Iterable[Side]) -> Record | None:
    names = {side.name for side in sides}
    found = (r for r in records if r["case"] == case.name and r["side"] in names and "value" in r)
    return min(found, key=lambda record: record["value"], default=None)


def rivals_of(case: Case) -> list[Side]:
    return [side for side in case.forms if side.rival]


def ratios(cases: list[Case], records: list[Record], against: Side | None = None) -> Ratios:
    """One side's figure over miniflow's; by default, the limit's or the best rival's."""
    found = {}
    for case in cases:
        ours = best_of(records, case, [MINIFLOW])
        theirs = best_of(records, case, [against] if against else rivals_of(case))
        goal = case.limit if case.limit and not against else theirs and theirs["value"]
        if goal and ours and ours["value"]:
            found[case.name] = goal / ours["value"]
    return found


def span(values: Iterable[float], unit: str = "x") -> str:
    """The lowest and the highest, to two digits."""
    rounded = sorted({float(f"{value:.2g}") for value in values})
    ends = dict.fromkeys(rounded[:1] + rounded[-1:])
    return " to ".join((f"{end:.0f}" if end >= 10 else f"{end:#.2g}") + unit for end in ends)


def table(cases: list[Case], runs: Sequence[list[Record]]) -> str:
    """A row a case, then summaries. Figures are medians over the runs; each ratio is taken within a run."""
    everything = [record for run in runs for record in run]
    cases = [case for case in cases if best_of(everything, case, case.forms)]
    sides = [side for side in sides_of(cases) if any(best_of(everything, case, [side]) for case in cases)]
    goal = "Limit" if any(case.limit for case in cases) else "Best peer"
    to_goal, has_peak = [ratios(cases, run) for run in runs], any("peak" in record for record in everything)
    rows = [
        ["Case", *(side.name for side in sides), goal, "Ratio", *["Of peak"] * has_peak],
        [":--", *["--:"] * len(sides), ":--", "--:", *["--:"] * has_peak],
    ]
    for case in cases:
        row = [case.name]
        for side in sides:
            values = [record["value"] for run in runs if (record := best_of(run, case, [side]))]
            row.append(case.measure.show(statistics.median(values)) if values else "")
        if case.limit:
            row.append(case.measure.show(case.limit))
        else:
            rival = best_of(everything, case, rivals_of(case))
            row.append(f"{rival['side']}, {rival['form']}" if rival else "")
        row.append(span(run[case.name] for run in to_goal if case.name in run))
        if has_peak:  # the highest that any run measured, since noise can only lower it
            peak = max(record.get("peak", 0) for record in everything)
            ours = filter(None, (best_of(run, case, [MINIFLOW]) for run in runs if case.flops))
            row.append(span((100 * record["flops"] / record["value"] / peak for record in ours), "%"))
        rows.append(row)
    summaries = [*_summary(f"the {goal.lower()}", to_goal, worst=min)]
    for side in (side for side in sides if side.name != MINIFLOW.name and not side.rival):
        summaries += _summary(side.name, [ratios(cases, run, side) for run in runs], lowest=min, highest=max)
    if has_peak:
        summaries.append(f"- The FMA peak is {peak / 1e9:.0f} GFLOP/s.")
    return "\n".join([*_aligned(rows), "", *summaries]).rstrip()


def _summary(against: str, runs: list[Ratios], **extremes: Callable[..., str]) -> Iterator[str]:
    if runs := [run for run in runs if run]:
        parts = [f"geometric mean {span(statistics.geometric_mean(run.values()) for run in runs)}"]
        for word, pick in extremes.items():
            picked = [(pick(run, key=run.get), run) for run in runs]
            names = "; ".join(dict.fromkeys(name for name, _ in picked))
            parts.append(f"{word} {span(run[name] for name, run in picked)} ({names})")
        yield f"- Against {against}: {', '.join(parts)}."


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
