"""Any arguments to LoDTensor, and any file given to load, are understood rightly or refused."""

import contextlib
import pickle
from itertools import accumulate

import numpy as np
import pytest
from checkpoints import FEED, contents, rewrite, trained
from fuzzing import examples, pick, tally
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import miniflow as mf
from miniflow.io.records import describe

small = st.integers(0, 4)
numbers = small | st.sampled_from([-1, 2**31, 2**62, 2**63 - 1, 2**63, -(2**63), 2**64])
atoms = numbers | st.sampled_from([None, True, 0.5, np.nan, "", "1", b"1", 1j, {}, {1: 2}, {3}, range(2)])
any_array = arrays.arrays(
    st.sampled_from(["f2", "f4", ">f8", "i1", "i8", "u8", "?", "c8", "U1", "M8[s]"]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
junk = st.recursive(atoms | any_array, lambda inner: st.lists(inner, max_size=3), max_leaves=6)
levels = st.lists(st.lists(small, max_size=4) | st.lists(numbers, max_size=5), max_size=2)
nested = st.lists(st.lists(st.lists(small, max_size=3), max_size=3), max_size=4)


@contextlib.contextmanager
def answer_or_refusal():
    try:
        yield
        tally("answered")
    except mf.MiniflowError as error:
        assert "is out of bounds" not in str(error)
        tally("refused")


def check_sound(tensor):
    """Kernels trust all of this."""
    assert tensor.dtype.kind in "biuf"
    counts = [*(len(level) - 1 for level in tensor.lod[1:]), *tensor.shape[:1]]
    for index, level in enumerate(tensor.lod):
        offsets = level.tolist()
        assert (offsets[0], offsets[-1], sorted(offsets)) == (0, counts[index], offsets)
        assert level.dtype == np.int64 and not level.flags.writeable
    assert repr(pickle.loads(pickle.dumps(tensor)).tolist()) == repr(tensor.tolist())
    assert repr(tensor).startswith("LoDTensor(")


@examples(60)
@given(small.map(np.arange) | junk, levels | junk, st.booleans())
def test_a_tensor_has_the_lod_it_was_given(data, lengths, as_offsets):
    if as_offsets:
        with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            lengths = [[0, *accumulate(level)] for level in lengths]
    with answer_or_refusal():
        tensor = (mf.LoDTensor if as_offsets else mf.LoDTensor.from_lengths)(data, lengths)
        check_sound(tensor)
        kept = [(level if as_offsets else np.diff(level)).tolist() for level in tensor.lod]
        assert kept == [list(level) for level in lengths]


@examples(60)
@given(
    nested | junk,
    st.sampled_from([1, 1, 2, 2, 3, 0, None]),
    st.sampled_from([None, "f4", "i4", "?", "x", "U"]),
)
def test_sequences_come_back_as_they_went_in(sequences, lod_level, dtype):
    def plain(value):
        if isinstance(value, str | bytes):  # only an empty one gets through, as an empty sequence
            return list(value)
        is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
        return repr(float(np.float32(value)) + 0) if is_number else [*map(plain, value)]

    with answer_or_refusal(), np.errstate(all="ignore"):
        tensor = mf.LoDTensor.from_sequences(sequences, lod_level, dtype)
        check_sound(tensor)
        assert plain(tensor.tolist()) == plain(sequences)


@examples(40)
@given(nested, st.lists(small, max_size=4) | junk)
def test_take_is_indexing(sequences, indices):
    tensor = mf.LoDTensor.from_sequences(sequences, 2)
    with answer_or_refusal():
        taken = tensor.take(indices)
        check_sound(taken)
        assert taken.tolist() == [sequences[index] for index in np.ravel(indices)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A path to write to, and the bytes of a trained model."""
    path = tmp_path_factory.mktemp("fuzz") / "model.safetensors"
    program, executor = trained(steps=0)
    mf.save(path, program, executor.scope)
    return path, path.read_bytes()


def meaning(path):
    program, scope = mf.load(path)
    return describe(program, program.parameters, []), contents(scope)


@examples(20)
@given(st.integers(0, 2**32))
def test_a_damaged_file_is_refused_or_means_the_same(saved, seed):
    (path, whole), random = saved, np.random.default_rng(seed)
    path.write_bytes(whole)
    original, at = meaning(path), random.integers(len(whole))
    flipped = bytes([whole[at] ^ 1 << random.integers(8)])
    path.write_bytes(whole[:at] + pick(random, [flipped] * 8 + [b"", flipped * 2]) + whole[at + 1 :])
    with answer_or_refusal():
        assert meaning(path) == original


def places(node):
    """Every (container, key) in a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@examples(10)
@given(st.integers(0, 2**32))
def test_an_edited_program_is_refused_or_runs_in_bounds(saved, seed):
    (path, whole), random = saved, np.random.default_rng(seed)

    def edit(record, tensors):
        del record["program_checksum"]
        everywhere = list(places(record["program"]))
        node, key = pick(random, everywhere)
        alike = [other[at] for other, at in everywhere if at == key and other is not node]
        odd = [None, -1, 0, 1, 2**40, 2**64, 0.5, "", "table", [], {}, True]
        node[key] = pick(random, pick(random, [odd, alike or odd, alike or odd]))
        if not random.integers(5):
            del node[key]

    path.write_bytes(whole)
    rewrite(path, edit)
    with answer_or_refusal():
        program, scope = mf.load(path)
        mf.Executor(scope=scope, check_bounds=True, fuse=False).run(program, FEED)
