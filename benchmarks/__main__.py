"""Race miniflow against PyTorch and JAX, and print a Markdown table for each suite."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import platform
import sys
from pathlib import Path

from tqdm import tqdm

from benchmarks import report, suites, worker
from benchmarks.case import Case, Options, Side, load

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="PATTERN", default="", help="cases that match a regular expression")
    parser.add_argument("--side", action="append", help="only this column; may be repeated")
    parser.add_argument("--width", type=int, default=96, help="the width of the ranker's extra case (96)")
    parser.add_argument("--json", metavar="FILE", type=Path, help="save every measurement")
    parser.add_argument(
        "--peers", metavar="FILE", type=Path, help="take the peers' figures from a saved file"
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; there are: {', '.join(SUITES)}")
    args.saved = json.loads(args.peers.read_text()) if args.peers else None
    if args.saved and args.saved["setting"]["device"] != args.device:
        parser.error(f"{args.peers} was not measured on {args.device}")
    return args


def measure(suite: str, cases: list[Case], side: Side, options: Options) -> list[worker.Record]:
    """A peer on the CPU runs under each malloc setting. miniflow runs only as users get it."""
    if not importlib.util.find_spec(side.library):
        print(f"{side.name} is left out: {side.library} is not installed.", file=sys.stderr)
        return []
    mallocs = list(worker.MALLOC) if side.library != "miniflow" and options.device == "cpu" else ["default"]
    records = (record for malloc in mallocs for record in worker.spawn(suite, side, malloc, options))
    total = len(mallocs) * sum(len(case.forms.get(side, ())) for case in cases)
    return list(tqdm(records, f"{suite}: {side.name}", total, leave=False, disable=None))


def setting(device: str) -> dict[str, object]:
    libraries = [name for name in ("numpy", "numba", "torch", "jax") if importlib.util.find_spec(name)]
    machine: dict[str, object] = {"device": device, "machine": platform.machine(), "cores": os.cpu_count()}
    machine["load at the start"] = round(os.getloadavg()[0], 2)  # on a busy machine the figures mean nothing
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {**machine, "python": platform.python_version(), **versions}


def main() -> int:
    args = parse()
    options = Options(args.device, args.only, args.width)
    measured_on, everything, status = setting(args.device), [], 0
    print(", ".join(f"{name} {value}" for name, value in measured_on.items()))
    for suite in args.suites or SUITES:
        description, cases = load(suite, options)
        names, records = {case.name for case in cases}, []
        sides = report.sides_of(cases)
        # Like each peer, miniflow gets two processes. They come first and last, as machines drift.
        for side in sides + [side for side in sides if side.library == "miniflow" and args.device == "cpu"]:
            if args.saved and side.library != "miniflow":
                same = (r for r in args.saved["records"] if (r["suite"], r["side"]) == (suite, side.name))
                records += [record for record in same if record["case"] in names]
            elif not args.side or side.name in args.side:
                records += measure(suite, cases, side, options)
        if records:
            print(f"\n## {suite}\n\n{description.strip()}\n\n{report.table(cases, records)}", flush=True)
        for fault in report.faults(records):
            print(f"\n**Fault.** {fault}")
            status = 1
        everything += records
        if args.json:
            args.json.write_text(json.dumps({"setting": measured_on, "records": everything}))
    return status


if __name__ == "__main__":
    sys.exit(main())
