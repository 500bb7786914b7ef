"""Reading tensors from a file."""

import tracemalloc

import miniflow as mf


def test_loading_makes_one_copy_which_can_be_trained(tmp_path):
    with mf.Program() as program:
        mf.optimizer.SGD(2**20).minimize(mf.layers.mean(mf.parameter("table", [2**20], init=3)))
    mf.save(tmp_path / "model", program, mf.Scope())
    tracemalloc.start()
    try:
        loaded, scope = mf.load(tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20  # the table has 4 MiB
    finally:
        tracemalloc.stop()
    mf.Executor(scope=scope).run(loaded)
    assert (scope["table"].data == 2).all()
    assert (mf.load(tmp_path / "model")[1]["table"].data == 3).all()
