"""Text to ids."""

import re
from collections.abc import Iterable

import miniflow as mf

WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")  # parts of snake_case and CamelCase names too


def terms(text: str) -> list[str]:
    """The first six and the first three letters of each word, so that "directory" meets "dir". No repeats."""
    words = dict.fromkeys(map(str.lower, WORD.findall(text)))
    return list(dict.fromkeys(word[:letters] for word in words for letters in (6, 3)))


class Vocabulary:
    def __init__(self) -> None:
        self._ids: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, texts: Iterable[str]) -> mf.LoDTensor:
        """One sequence of ids for each text. New terms get new ids."""
        ids = [[self._ids.setdefault(term, len(self._ids)) for term in terms(text)] for text in texts]
        return mf.LoDTensor.from_sequences(ids, dtype="int64")

    def look_up(self, texts: Iterable[str]) -> mf.LoDTensor:
        """One sequence of ids for each text. Unknown terms are dropped."""
        ids = [[self._ids[term] for term in terms(text) if term in self._ids] for text in texts]
        return mf.LoDTensor.from_sequences(ids, dtype="int64")
