"""The forms that a checkpoint's files take, and the error for each that cannot be used."""

import fnmatch
import json
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file
from tiny_encoders import WIDTH, Tiny, write_json

import miniflow as mf


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path / "tiny", task="ForSequenceClassification")


def weights(tiny):
    return mf.pretrained.load(tiny.folder, name="tiny").weights


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(found[name], array, strict=True)


def refused(source, match, **options):
    with pytest.raises(mf.MiniflowError, match=match) as caught:
        mf.pretrained.load(source, **options)
    assert str(source) in str(caught.value)


def test_old_names_and_buffers(tiny):
    expected = weights(tiny)
    tiny.weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in tiny.weights.items()
    }
    tiny.weights |= {"bert.embeddings.position_ids": np.arange(9), "cls.predictions.bias": np.ones(3)}
    tiny.write()
    assert_same(weights(tiny), expected)


def test_shards(tiny):
    expected = weights(tiny)
    (tiny.folder / "model.safetensors").unlink()
    files = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tiny.weights)}
    for file in set(files.values()):
        save_file({name: tiny.weights[name] for name in files if files[name] == file}, tiny.folder / file)
    write_json(tiny.folder / "model.safetensors.index.json", {"weight_map": files})
    assert_same(weights(tiny), expected)
    (tiny.folder / file).unlink()
    refused(tiny.folder, file)
    write_json(tiny.folder / "model.safetensors.index.json", {"weight_map": {"a": "../other.safetensors"}})
    refused(tiny.folder, "leads out of")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_float_types(tiny, dtype):
    tiny.weights = {name: np.round(array * 32) / 32 for name, array in tiny.weights.items()}  # exact in all
    tiny.write()
    expected = weights(tiny)
    for name, array in tiny.weights.items():
        upper_halves = array.view("<u2")[..., 1::2].copy()
        tiny.weights[name] = upper_halves if dtype == "bfloat16" else array.astype(dtype)
    tiny.write()
    if dtype == "bfloat16":  # NumPy lacks it
        saved = (path := tiny.folder / "model.safetensors").read_bytes()
        size = int.from_bytes(saved[:8], "little")
        header = saved[8 : 8 + size].replace(b'"U16"', b'"BF16"')
        path.write_bytes(len(header).to_bytes(8, "little") + header + saved[8 + size :])
    assert_same(weights(tiny), expected)


def test_an_encoder_in_a_folder_of_its_own(tmp_path):
    Tiny(tmp_path / "0_Transformer")
    path = Tiny(tmp_path / "flat").add_modules(Pooling={}).folder
    modules = json.loads((path / "modules.json").read_text())
    write_json(tmp_path / "modules.json", [modules[0] | {"path": "0_Transformer"}, modules[1]])
    shutil.copytree(path / "1_Pooling", tmp_path / "1_Pooling")
    assert_array_equal(*(mf.pretrained.load(folder).predict(["my card"]) for folder in (tmp_path, path)))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bert.encoder.layer.1.output.dense.bias", None, "layer.1.output.dense.bias' is missing"),
        ("classifier.weight", None, "'classifier.weight' is missing"),
        ("classifier.bias", np.ones(4), r"'classifier.bias' has shape \[4\].* \[3\]"),
        ("bert.embeddings.LayerNorm.bias", np.ones(WIDTH, "int8"), "LayerNorm.bias' is int8"),
        ("bert.encoder.layer.2.output.dense.bias", np.ones(WIDTH), "no place for .*layer.2"),
        ("pooler.dense.bias", np.ones(WIDTH), "'pooler.dense.bias' twice"),
    ],
)
def test_a_bad_weight_is_named(tiny, name, value, message):
    tiny.weights = {key: array for key, array in (tiny.weights | {name: value}).items() if array is not None}
    tiny.write()
    refused(tiny.folder, message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model_type", "mpnet", "`model_type` = 'mpnet' is not supported.*'distilbert'"),
        ("hidden_act", "mish", "`hidden_act` = 'mish'"),
        ("position_embedding_type", "relative_key", "`position_embedding_type` = 'relative_key'"),
        ("is_decoder", True, "`is_decoder`"),
        ("auto_map", {"AutoModel": "modeling.Own"}, "`auto_map`"),
        ("quantization_config", {"bits": 4}, "`quantization_config`"),
        ("num_attention_heads", 3, "3 attention heads"),
        ("hidden_size", "wide", "`hidden_size`"),
        ("id2label", {"1": "a", "2": "b", "3": "c"}, "`id2label`"),
    ],
)
def test_a_bad_setting_is_named(tiny, name, value, message):
    write_json(tiny.folder / "config.json", tiny.config | {name: value})
    refused(tiny.folder, message)


def test_a_bad_setting_of_sentence_transformers_is_named(tiny):
    refused(tiny.add_modules(Pooling={"pooling_mode": "median"}).folder, "pooling_mode.*'median'")
    dense = {"out_features": 4, "activation_function": "own.Activation"}
    refused(tiny.add_modules(Pooling={}, Dense=dense).folder, "own.Activation")
    write_json(tiny.folder / "config_sentence_transformers.json", {"default_prompt_name": "query"})
    refused(tiny.folder, "default_prompt_name")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(tiny, file):
    path = tiny.folder / file
    path.write_bytes(path.read_bytes()[:-9])
    refused(tiny.folder, f"{file}: (Invalid JSON|it is truncated)")
    path.unlink()
    refused(tiny.folder, file)


def test_pickles_are_never_read(tiny):
    (tiny.folder / "model.safetensors").rename(tiny.folder / "pytorch_model.bin")
    refused(tiny.folder, "pytorch_model.bin.*save_pretrained")


def test_what_is_no_folder(tiny):
    refused(tiny.folder / "config.json", "it is a file")
    refused(tiny.folder / "absent", "no such folder")
    refused("./absent", "no such folder")
    refused(tiny.folder, "revision", revision="main")
    refused(None, "name or a folder")


def test_only_what_is_needed_is_downloaded(tiny, tmp_path, monkeypatch):
    tiny.add_modules(Pooling={})
    for spare in "pytorch_model.bin", "modeling.py", "onnx/config.json":
        write_json(tiny.folder / spare, {})
    cache = tmp_path / "cache"

    def files(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    def download(name, revision, allow_patterns):
        assert (name, revision) == ("someone/tiny", "v1")
        for pattern in allow_patterns:
            for file in fnmatch.filter(files(tiny.folder), pattern):
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(tiny.folder / file, cache / file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert mf.pretrained.load("someone/tiny", revision="v1").predict(["card"]).shape == (1, WIDTH)
    assert files(tiny.folder) - files(cache) == {"pytorch_model.bin", "modeling.py", "onnx/config.json"}
    shutil.rmtree(cache)
    write_json(tiny.folder / "config.json", tiny.config | {"model_type": "gpt2"})
    refused("someone/tiny", "gpt2", revision="v1")
    assert "model.safetensors" not in files(cache)


def test_offline_or_misnamed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    refused("someone/tiny", "not in the local cache, and could not be downloaded")
    refused("a/b/c", "neither a folder nor a model")


@pytest.mark.parametrize("package", ["huggingface_hub", "tokenizers"])
def test_a_missing_package_names_the_extra(tiny, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    refused(tiny.folder if package == "tokenizers" else "someone/tiny", f"extra `pretrained`.*{package}")
