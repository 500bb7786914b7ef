"""Texts to ids, by the package `tokenizers`, set up as transformers and sentence-transformers would.

Every setting is passed in the format of tokenizer.json, which all versions of that package read.
"""

import json
import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt

from miniflow.core.dtypes import as_array
from miniflow.core.errors import InvalidError, OutOfRangeError, WrongTypeError
from miniflow.core.optional import optional
from miniflow.core.tensor import LoDTensor
from miniflow.io.disk import file_error, replacing
from miniflow.pretrained.checkpoint import Settings, UnsupportedError, read_json, read_text, reading

Spec = dict[str, Any]  # a tokenizer.json, or a part of one
Text = str | tuple[str, str]  # one, or a pair

BLOCK = 1024  # texts that are tokenized at once; the package's results are many times as large as the ids

# The classes of transformers that a vocabulary alone describes. Others have such files too, and more rules.
WORD_PIECE_CLASSES = "Bert", "DistilBert", "Electra", "MobileBert"
BYTE_LEVEL_CLASSES = ("Roberta",)


class Tokenizer:
    """Turns texts into the feeds "ids" and "types", cut to `max_length` tokens."""

    def __init__(self, spec: str) -> None:
        """`spec` is the text of a tokenizer.json."""
        tokenizers = optional("tokenizers", "tokenizing (miniflow's extra `pretrained`)")
        try:
            parsed = tokenizers.Tokenizer.from_str(spec)
            self._tokenizer = parsed.compile() if hasattr(parsed, "compile") else parsed  # from version 1 on
        except Exception as error:  # the package raises nothing more exact
            raise InvalidError(f"the tokenizer is damaged or not supported: {error}") from None
        self._spec = spec

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        spec = read_text(Path(path))
        with reading(Path(path)):
            return cls(spec)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one tokenizer.json that holds all settings."""
        try:
            with replacing(Path(path)) as temporary:
                temporary.write_text(self._spec, "utf-8")
        except OSError as error:
            raise file_error(f"cannot save {path}", error) from error

    def __call__(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> dict[str, LoDTensor]:
        return self.encode(paired(texts, pairs))

    def encode(self, texts: list[Text]) -> dict[str, LoDTensor]:
        """The feeds for what `paired` gave."""
        ids, types = [], []
        for start in range(0, len(texts), BLOCK):
            for encoding in self._tokenizer.encode_batch(texts[start : start + BLOCK]):
                ids.append(np.array(encoding.ids, np.int64))
                types.append(np.array(encoding.type_ids, np.int64))
        tensor = LoDTensor.from_sequences(ids, dtype="int64")
        joined = np.concatenate(types or [tensor.data])
        return {"ids": tensor, "types": LoDTensor.trusted(joined, tensor.lod)}

    def tokens(self, ids: Iterable[int] | LoDTensor) -> list[str]:
        """The token of each id. Those of a LoDTensor come in the order of its rows."""
        given = as_array(np.asarray(ids) if isinstance(ids, LoDTensor) else list(ids), "int64")
        return [*map(self._token, given.ravel().tolist())]

    def _token(self, id: int) -> str:
        if not 0 <= id < 2**32 or (token := self._tokenizer.id_to_token(id)) is None:
            raise OutOfRangeError(f"id {id} is not in the vocabulary")
        return token


def paired(texts: Iterable[str], pairs: Iterable[str] | None) -> list[Text]:
    """The checked texts, each with its partner if there are pairs."""
    firsts = _strings(texts, "texts")
    if pairs is None:
        return list(firsts)
    if len(seconds := _strings(pairs, "pairs")) != len(firsts):
        raise InvalidError(f"expected a pair for each of {len(firsts)} texts, but got {len(seconds)}")
    return list(zip(firsts, seconds, strict=True))


def _strings(given: Any, name: str) -> list[str]:
    is_table = hasattr(given, "columns")  # iterating over one gives the names of its columns
    if is_table or isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise WrongTypeError(f"{name} must be a list of strings, but is a {type(given).__name__}")
    strings = given.to_pylist() if hasattr(given, "to_pylist") else list(given)
    for index, text in enumerate(strings):
        if not isinstance(text, str):
            raise WrongTypeError(f"{name}[{index}] must be a string, but is {text!r:.80}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidError(f"{name}[{index}] is not valid Unicode: {error}") from None
    return strings


class Token(Settings):
    """An added token, which is matched in a text before the text is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


Named = Annotated[Token, BeforeValidator(lambda given: {"content": given} if type(given) is str else given)]


class SpecialTokens(Settings):
    """special_tokens_map.json."""

    cls_token: Named | None = None
    sep_token: Named | None = None
    unk_token: Named | None = None
    pad_token: Named | None = None
    mask_token: Named | None = None
    additional_special_tokens: list[Named] | None = None


class TokenizerConfig(SpecialTokens):
    """tokenizer_config.json."""

    tokenizer_class: str | None = None
    max_length: float | None = Field(None, ge=1, validation_alias=AliasChoices("model_max_length", "max_len"))
    truncation_side: Literal["left", "right"] | None = None
    added_tokens_decoder: dict[int, Token] = Field(default_factory=dict)
    lowercase: bool = Field(True, validation_alias="do_lower_case")
    handle_chinese_chars: bool = Field(True, validation_alias="tokenize_chinese_chars")
    strip_accents: bool | None = None
    add_prefix_space: bool | None = False


class SentenceConfig(Settings):
    """sentence_bert_config.json."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


NORMALIZER_SETTINGS = {"lowercase", "handle_chinese_chars", "strip_accents"}


def read_tokenizer(folder: Path, longest: int) -> Tokenizer:
    """A checkpoint's tokenizer, for a model that takes `longest` tokens at most."""
    config = read_json(folder / "tokenizer_config.json", TokenizerConfig, "{}")
    sentences = read_json(
        min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json"),
        SentenceConfig,
        "{}",
    )
    if os.path.lexists(path := folder / "tokenizer.json"):
        spec = read_json(path, Spec)
    else:
        spec = _from_vocabulary(path := folder, config)
    # What tokenizer_config.json says wins.
    if (spec.get("normalizer") or {}).get("type") == "BertNormalizer":
        spec["normalizer"] |= config.model_dump(include=NORMALIZER_SETTINGS, exclude_unset=True)
    if (spec.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
        spec["pre_tokenizer"] |= config.model_dump(
            include={"add_prefix_space"}, exclude_unset=True, exclude_none=True
        )
    if sentences.do_lower_case:
        steps = [{"type": "Lowercase"}, *filter(None, [spec.get("normalizer")])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    side = config.truncation_side or (spec.get("truncation") or {}).get("direction", "right")
    spec["padding"] = None
    spec["truncation"] = {
        "max_length": int(min(sentences.max_seq_length or config.max_length or longest, longest)),
        "direction": side.capitalize(),
        "strategy": "LongestFirst",
        "stride": 0,
    }
    with reading(path):
        return Tokenizer(json.dumps(spec))


def _from_vocabulary(folder: Path, config: TokenizerConfig) -> Spec:
    kind = (config.tokenizer_class or "").partition("Tokenizer")[0]
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if has_merges and kind in ("", *BYTE_LEVEL_CLASSES):
        return _byte_level(folder, config)
    if (folder / "vocab.txt").exists() and kind in ("", *WORD_PIECE_CLASSES):
        return _word_piece(folder, config)
    raise UnsupportedError(
        f"its {config.tokenizer_class or 'tokenizer'} has no tokenizer.json, BERT's vocab.txt, or RoBERTa's "
        "vocab.json and merges.txt; add those files, or tokenize with another library and feed the ids"
    )


def _word_piece(folder: Path, config: TokenizerConfig) -> Spec:
    words = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")  # `splitlines` would cut some
    vocabulary = {word: id for id, word in enumerate(words)}
    usual = [Token(content=name) for name in ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")]
    added, (first, separator, unknown) = _added_tokens(folder, config, vocabulary, usual)
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "BertNormalizer", "clean_text": True}
        | config.model_dump(include=NORMALIZER_SETTINGS),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": first, "sep": separator},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": unknown[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _byte_level(folder: Path, config: TokenizerConfig) -> Spec:
    vocabulary = read_json(folder / "vocab.json", dict[str, int])
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    usual = [Token(content=name) for name in ("<s>", "</s>", "<unk>", "<pad>")]
    usual.append(Token(content="<mask>", lstrip=True))
    added, (first, separator, _) = _added_tokens(folder, config, vocabulary, usual)
    options = {"add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "ByteLevel", "use_regex": True} | options,
        "post_processor": {"type": "RobertaProcessing", "cls": first, "sep": separator} | options,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def _added_tokens(
    folder: Path, config: TokenizerConfig, vocabulary: dict[str, int], usual: list[Token]
) -> tuple[list[Spec], list[tuple[str, int]]]:
    """All added tokens; and the text and id of the first token, the separator and the unknown one.

    `usual` has the default for each role in `SpecialTokens`.
    """
    mapped = read_json(folder / "special_tokens_map.json", SpecialTokens, "{}")
    roles = zip(SpecialTokens.model_fields, usual, strict=False)
    special = [getattr(config, role) or getattr(mapped, role) or token for role, token in roles]
    special += config.additional_special_tokens or mapped.additional_special_tokens or []
    extra = read_json(folder / "added_tokens.json", dict[str, int], "{}")
    ids = vocabulary | extra | {token.content: id for id, token in config.added_tokens_decoder.items()}
    for token in special[:3]:
        if token.content not in ids:
            raise InvalidError(f"the vocabulary in {folder} lacks the token {token.content!r}")
    added = {id: Token(content=word, normalized=True, special=False) for word, id in extra.items()}
    added |= {ids[token.content]: token for token in special if token.content in ids}
    added |= config.added_tokens_decoder
    listed = [{"id": id, **added[id].model_dump()} for id in sorted(added)]
    return listed, [(token.content, ids[token.content]) for token in special[:3]]
