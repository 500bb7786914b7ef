"""How the examples read their data files."""

import fileinput
import unicodedata
import zlib
from pathlib import Path


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file, gzipped or not. An accent is the same whether stored composed or not."""
    try:
        with fileinput.hook_compressed(path, "r", encoding="utf-8-sig") as file:
            return [unicodedata.normalize("NFC", line) for line in file]
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
