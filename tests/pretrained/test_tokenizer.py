"""Tokenizers from each kind of file, with the settings that transformers applies."""

import json

import numpy as np
import pyarrow as pa
import pytest
from tiny_encoders import POSITIONS, WORDS, Tiny, write_json

import miniflow as mf


def tokenizer(folder, **files):
    for name, settings in files.items():
        write_json(folder / f"{name}.json", settings)
    return mf.pretrained.load(folder).tokenizer


def tokens(tokenizer, *texts):
    return " ".join(tokenizer.tokens(tokenizer(*([text] for text in texts))["ids"].data))


@pytest.fixture(params=["vocab.txt", "tokenizer.json"])
def bert(request, tmp_path):
    """As published, tokenizer.json often has padding and truncation that no one should use."""
    Tiny(tmp_path)
    if request.param == "tokenizer.json":
        tokenizer(tmp_path).save(path := tmp_path / "tokenizer.json")
        spec = json.loads(path.read_text())
        spec["truncation"]["max_length"] = 4
        spec["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
        spec["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
        write_json(path, spec)
        (tmp_path / "vocab.txt").unlink()
    return tmp_path


def test_word_pieces(bert):
    plain = tokenizer(bert)
    assert tokens(plain, "My Cards [MASK] café? zebra") == "[CLS] my card ##s [MASK] cafe ? [UNK] [SEP]"
    feed = plain(["my card", ""], ["lost", ""])
    assert feed["ids"].tolist() == [[2, 5, 6, 3, 9, 3], [2, 3, 3]]
    assert feed["types"].tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 1]]
    assert [(tensor.count, tensor.dtype) for tensor in plain([]).values()] == [(0, np.int64)] * 2


def test_case(bert):
    cased = tokenizer(bert, tokenizer_config={"do_lower_case": False})
    assert tokens(cased, "Card café") == "[CLS] Card [UNK] [SEP]"
    assert tokens(tokenizer(bert, sentence_bert_config={"do_lower_case": True}), "Card") == "[CLS] card [SEP]"


def test_long_texts_are_cut(bert):
    long = "my " + "card " * 30 + "lost"
    assert tokenizer(bert, tokenizer_config={"model_max_length": 1e30})([long])["ids"].shape == (POSITIONS,)
    assert tokens(tokenizer(bert, tokenizer_config={"max_len": 4}), long) == "[CLS] my card [SEP]"
    left = tokenizer(bert, tokenizer_config={"model_max_length": 6, "truncation_side": "left"})
    assert tokens(left, "is", long) == "[CLS] is [SEP] card lost [SEP]"
    assert tokens(tokenizer(bert, sentence_bert_config={"max_seq_length": 3}), long) == "[CLS] lost [SEP]"


def test_a_vocabulary_from_windows_with_odd_tokens(tmp_path):
    Tiny(tmp_path)
    words = [*WORDS, "\u2028", "\x85", "last"]
    (tmp_path / "vocab.txt").write_text("\n".join(words), "utf-8-sig", newline="\r\n")
    assert tokenizer(tmp_path)(["[PAD] last"])["ids"].tolist() == [[2, 0, len(words) - 1, 3]]


def test_added_tokens(tmp_path):
    Tiny(tmp_path)
    added = tokenizer(
        tmp_path,
        added_tokens={"iban": len(WORDS)},
        tokenizer_config={"added_tokens_decoder": {len(WORDS) + 1: {"content": "[Q]"}}},
        special_tokens_map={"cls_token": {"content": "[MASK]"}},
    )
    assert added(["[Q] my IBAN"])["ids"].tolist() == [[4, len(WORDS) + 1, 5, len(WORDS), 3]]


def test_byte_pairs(tmp_path):
    Tiny(tmp_path, "roberta")
    plain = tokenizer(tmp_path)
    assert tokens(plain, "ab ab <mask>", "ba") == "<s> ab Ġab <mask> </s> </s> b a </s>"
    assert not plain(["ab"], ["ba"])["types"].data.any()
    assert plain(["ab " * 30])["ids"].shape == (POSITIONS - 2,)
    assert tokens(tokenizer(tmp_path, tokenizer_config={"add_prefix_space": True}), "ab") == "<s> Ġab </s>"


def test_without_a_known_tokenizer_only_tokenizing_fails(tmp_path):
    Tiny(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    encoder = mf.pretrained.load(tmp_path)
    with pytest.raises(mf.MiniflowError, match="BertJapaneseTokenizer"):
        encoder.tokenize(["card"])


def test_a_damaged_tokenizer_is_named(tmp_path):
    Tiny(tmp_path)
    with pytest.raises(mf.MiniflowError, match=r"tokenizer\.json: the tokenizer is damaged"):
        tokenizer(tmp_path, tokenizer={"model": 3})


def test_any_column_of_strings(bert):
    plain, texts = tokenizer(bert), ["my", "card"]
    for column in tuple(texts), iter(texts), np.array(texts), pa.chunked_array([texts]):
        assert plain(column)["ids"].tolist() == [[2, 5, 3], [2, 6, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my card"], "texts must be a list of strings, but is a str"),
        ([{"my", "card"}], "is a set"),
        ([pa.table({"text": ["my"]})], "is a Table"),
        ([["my", None]], r"texts\[1\] must be a string, but is None"),
        ([["my"], [float("nan")]], r"pairs\[0\] must be a string"),
        ([["my", "card"], ["lost"]], "each of 2 texts, but got 1"),
        ([["\ud83d"]], r"texts\[0\] is not valid Unicode"),
    ],
)
def test_what_is_no_list_of_texts(tmp_path, arguments, message):
    Tiny(tmp_path)
    with pytest.raises(mf.MiniflowError, match=message):
        tokenizer(tmp_path)(*arguments)


def test_the_tokens_of_a_batch_and_of_unknown_ids(tmp_path):
    Tiny(tmp_path)
    plain = tokenizer(tmp_path)
    assert " ".join(plain.tokens(plain(["my card", "is"])["ids"])) == "[CLS] my card [SEP] [CLS] is [SEP]"
    assert plain.tokens([]) == []
    for id in -100, 9999:
        with pytest.raises(mf.MiniflowError, match=f"id {id} is not in the vocabulary"):
            plain.tokens([id])
