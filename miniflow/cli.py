"""The `miniflow` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from miniflow.core.errors import MiniflowError
from miniflow.demo import app
from miniflow.display import catalog


def _demo(args: argparse.Namespace) -> None:
    app.run(" ".join(args.query) if args.query else None, args.device, args.json)


def _ops(args: argparse.Namespace) -> None:
    print(catalog.markdown() if args.markdown else catalog.describe(args.op) if args.op else catalog.table())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="miniflow", description="Variable-length sequences, without padding."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    about = "train a ranker that searches Python's standard library"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("query", nargs="*", help='what to search for, such as "shuffle a list"')
    demo.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    demo.add_argument("--json", action="store_true", help="print the test figures as one JSON object")
    demo.set_defaults(command=_demo)

    about = "list the ops by device and dtype, or describe one op or layer"
    ops = commands.add_parser("ops", help=about, description=about)
    choice = ops.add_mutually_exclusive_group()
    choice.add_argument("op", nargs="?", help="an op or layer to describe, such as cos_sim or fc")
    choice.add_argument("--markdown", action="store_true", help="print the reference page, docs/ops.md")
    ops.set_defaults(command=_ops)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        args.command(args)
        sys.stdout.flush()
    except MiniflowError as error:
        print(f"miniflow: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does, so the flush at exit must go nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
