"""Race miniflow against PyTorch and JAX, and print a Markdown table for each suite."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import report, suites, worker
from benchmarks.case import MINIFLOW, Case, Options, Side, load

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="PATTERN", default="", help="cases that match a regular expression")
    parser.add_argument("--side", action="append", help="only this column; may be repeated")
    parser.add_argument("--width", type=int, default=Options.width, help="of the ranker's extra case (96)")
    parser.add_argument("--checkout", metavar="FOLDER", type=Path, help="another miniflow, for first_step")
    parser.add_argument("--json", metavar="FILE", type=Path, help="save every measurement")
    parser.add_argument("--margin", type=float, default=1.5, help="how far behind a finalist may be (1.5)")
    parser.add_argument("--jobs", type=int, default=1, help="forms that compile side by side (1)")
    saved = parser.add_mutually_exclusive_group()
    saved.add_argument("--peers", metavar="FILE", type=read, help="take the peers' figures from a saved run")
    saved.add_argument(
        "--finalists",
        metavar="FILE",
        type=read,
        help="skip each peer's forms that were far behind its best in that run",
    )
    saved.add_argument("--show", metavar="FILE", type=read, nargs="+", help="print saved runs, with ranges")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; there are: {', '.join(SUITES)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    for run in filter(None, [args.peers, args.finalists, *(args.show or ())]):
        if run["setting"]["device"] != args.device:
            parser.error(f"a saved run was measured with --device {run['setting']['device']}")
    if args.checkout and not (args.checkout / "miniflow").is_dir():
        parser.error(f"{args.checkout} has no folder named miniflow")
    return args


def read(path: str) -> dict[str, Any]:
    try:
        return json.loads(Path(path).read_text())
    except OSError as error:
        raise argparse.ArgumentTypeError(error) from error


def records_of(run: dict[str, Any] | None, suite: str, cases: list[Case]) -> list[worker.Record]:
    names = {"", *(case.name for case in cases)}  # a worker that dies has no case
    return [r for r in run["records"] if r["suite"] == suite and r["case"] in names] if run else []


def beaten(
    cases: list[Case], records: list[worker.Record], margin: float
) -> Iterator[tuple[str, str, str, str]]:
    """The case, side, form and malloc of each record that is far behind that peer's own best.

    No peer drops out whole, since a slow spell of the machine can hit all of one peer's forms.
    """
    for case in cases:
        for peer in (side for side in case.forms if side.library != "miniflow"):
            if best := report.best_of(records, case, [peer]):
                for r in records:
                    if report.best_of([r], case, [peer]) and r["value"] > margin * best["value"]:
                        yield r["case"], r["side"], r["form"], r["malloc"]


def jobs_of(
    suite: str, cases: list[Case], side: Side, skipped: set[Any], args: argparse.Namespace
) -> list[worker.Job]:
    """A peer on the CPU runs under each malloc setting. miniflow runs once, as users get it."""
    if side.library != "miniflow" and not importlib.util.find_spec(side.library):
        print(f"{side.name} is left out: {side.library} is not installed.", file=sys.stderr)
        return []
    processes: dict[Any, list[worker.Entry]] = {}
    for malloc in worker.MALLOC if side.library != "miniflow" and args.device == "cpu" else ["default"]:
        for case in cases:
            for form in case.forms.get(side, ()):
                if (case.name, side.name, form, malloc) not in skipped:
                    entry, isolated = (case.name, form), case.measure.isolated or args.jobs > 1
                    processes.setdefault((malloc, isolated and entry), []).append(entry)
    return [worker.Job(suite, side, malloc, entries) for (malloc, _), entries in processes.items()]


def race(
    suite: str, cases: list[Case], args: argparse.Namespace, options: Options
) -> Iterator[worker.Record]:
    skipped, jobs = set(beaten(cases, records_of(args.finalists, suite, cases), args.margin)), []
    for side in report.sides_of(cases):
        if args.peers and side.library != "miniflow":
            yield from (r for r in records_of(args.peers, suite, cases) if r["side"] == side.name)
        elif not args.side or side.name in args.side:
            jobs += jobs_of(suite, cases, side, skipped, args)
    batches = (jobs[first : first + args.jobs] for first in range(0, len(jobs), args.jobs))
    records = (record for batch in batches for record in worker.spawn(batch, options))
    yield from tqdm(records, suite, sum(len(job.entries) for job in jobs), leave=False, disable=None)


def add_peak(records: list[worker.Record]) -> None:
    if counted := [record for record in records if record["side"] == MINIFLOW.name and "flops" in record]:
        peak = worker.fma_peak()
        for record in counted:
            record["peak"] = peak


def save(run: dict[str, Any], path: Path | None) -> None:
    """In one step, so that a run that is killed leaves all that it had measured."""
    if path:
        (draft := path.with_name(f"{path.name}.part")).write_text(json.dumps(run))
        draft.replace(path)


def setting(device: str) -> dict[str, object]:
    libraries = [name for name in ("numpy", "llvmlite", "torch", "jax") if importlib.util.find_spec(name)]
    machine: dict[str, object] = {"device": device, "machine": platform.machine(), "cores": os.cpu_count()}
    machine["load at the start"] = round(os.getloadavg()[0], 2)  # on a busy machine the figures mean nothing
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {**machine, "python": platform.python_version(), **versions}


def main() -> int:
    args = parse()
    checkout = str(args.checkout.resolve()) if args.checkout else ""
    this_run: dict[str, Any] = {"setting": setting(args.device), "checkout": checkout, "records": []}
    runs, status = args.show or [this_run], 0
    options = Options(args.device, args.only, args.width, max(run.get("checkout", "") for run in runs))
    for run in runs:
        print(", ".join(f"{name} {value}" for name, value in run["setting"].items()))
    for suite in args.suites or SUITES:
        description, cases = load(suite, options)
        if not args.show:
            for record in race(suite, cases, args, options):
                this_run["records"].append(record)
                save(this_run, args.json)
            if args.device == "cpu":
                add_peak(records_of(this_run, suite, cases))
            save(this_run, args.json)
        found = [records for run in runs if (records := records_of(run, suite, cases))]
        if found:
            print(f"\n## {suite}\n\n{description.strip()}\n\n{report.table(cases, found)}", flush=True)
        for fault in (fault for records in found for fault in report.faults(records)):
            print(f"\n**Fault.** {fault}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
