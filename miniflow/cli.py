"""The `miniflow` command."""

import argparse
import sys
from collections.abc import Sequence

from miniflow.core.errors import MiniflowError
from miniflow.demo import app


def _demo(args: argparse.Namespace) -> None:
    app.run(" ".join(args.query) if args.query else None, args.device, args.json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="miniflow", description="Variable-length sequences, without padding."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    about = "train a ranker that searches Python's standard library"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("query", nargs="*", help='what to search for, such as "read a csv file"')
    demo.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    demo.add_argument("--json", action="store_true", help="print the test figures as one JSON object")
    demo.set_defaults(command=_demo)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        args.command(args)
    except MiniflowError as error:
        print(f"miniflow: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
