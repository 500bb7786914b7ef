"""The second stage of making a plan: from its actions to the functions that a run calls in turn."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

from miniflow.backends.backend import Backend, Command, While
from miniflow.compiler.nodes import Call, Wave, commits
from miniflow.runtime.actions import Action
from miniflow.runtime.frame import Frame
from miniflow.runtime.loops import Repeated, repeat_calls


def calls_of(actions: list[Action], backend: Backend, frame: Frame) -> list[Callable[[], object]]:
    """Consecutive waves become one tape. Tapes point into the frame, so it can get no more words."""
    calls: list[Callable[[], object]] = []
    commit: int | None = None  # the index of the first call that writes state
    actions = [_on_tape(action) for action in actions] if backend.runs_loops else actions
    for are_commands, group in groupby(actions, lambda action: isinstance(action, Command)):
        alike: list[Any] = list(group)
        if are_commands:
            if commit is None and any(commits(wave) for wave in alike if isinstance(wave, Wave)):
                commit = len(calls)
            calls.append(backend.tape(alike, frame))
            continue
        for action in alike:
            if isinstance(action, Repeated):
                step = calls_of(action.actions, backend, frame)
                calls.append(partial(repeat_calls, frame, action.word, step))
            elif isinstance(action, Call):
                calls += [action.function] if action.harmless else [*backend.wait(), action.function]
            else:
                calls += [*backend.wait(), action]
    if commit is not None and commit + 1 < len(calls):  # a profile has calls between the commit's waves
        calls[commit:] = [partial(_call_all, calls[commit:])]
    return calls


def _on_tape(action: Action) -> Any:
    """A loop whose step needs no Python, as a command of a tape. Any other action stays as it is."""
    if not isinstance(action, Repeated):
        return action
    step = [_on_tape(part) for part in action.actions]
    return While(action.word, step) if all(isinstance(part, Command) for part in step) else action


def _call_all(calls: Iterable[Callable[[], object]]) -> None:
    """Once the first has run, Ctrl-C or a signal handler's `sys.exit` waits for the rest."""
    pending = iter(calls)
    try:
        for call in pending:
            call()
    except (KeyboardInterrupt, SystemExit):
        _call_all(pending)
        raise
