"""A plugin's device, the disk cache, the count of cores, and code for other processors."""

import os
import re

import llvmlite.binding as llvm
import pytest
from support import run_python

from miniflow.backends import cache
from miniflow.backends.cpu import machine_code, pool, product
from miniflow.backends.cpu.target import Target


def test_a_plugin_adds_a_device():
    """In a process of its own, since a device stays registered."""
    code = """
        import miniflow as mf
        from miniflow.backends.cpu.backend import CpuBackend
        from miniflow.core.device import Device

        class Toy(Device):
            kind = name = "toy"

        class ToyBackend(CpuBackend):
            device = Toy()

            def __init__(self, number):
                numbers.append(number)

            def tape(self, waves, frame):
                play = super().tape(waves, frame)
                return lambda: (played.append(waves), play())

        numbers, played = [], []
        mf.backends.register("toy", ToyBackend)
        with mf.Program() as program:
            out = mf.layers.relu(mf.data("x", [-1, 2]) @ mf.parameter("w", [2, 2], init=[[1, 2], [3, -4]]))
        for name in "toy", "toy:0", "toy:3":
            played.clear()
            executor = mf.Executor(name)
            (result,) = executor.run(program, {"x": [[1, 1]]}, [out])
            print(result.tolist(), executor.device.name, bool(played))
        print(numbers)
        try:
            mf.Executor("tpu")
        except mf.MiniflowError as error:
            print(error)
    """
    *runs, numbers, error = run_python(code).splitlines()
    assert runs == ["[[4.0, 0.0]] toy True"] * 3
    assert numbers == "[None, 0, 3]"
    assert "'toy'" in error and "'tpu'" in error


ENTRY = 8192  # bytes


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    """A cache with room for eight entries."""
    monkeypatch.setenv("MINIFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 8 * ENTRY)
    return tmp_path


@pytest.mark.parametrize(("count", "left"), [(0, 0), (8, 8), (9, 6), (30, 6)])
def test_trim_keeps_the_newest_entries_and_other_files(count, left, small_cache):
    names = ["notes.txt", *(cache.key(str(number)) for number in range(count))]
    for seconds, name in enumerate(names):
        (small_cache / name).write_bytes(bytes(ENTRY))
        os.utime(small_cache / name, (seconds, seconds))
    cache.trim()
    assert set(os.listdir(small_cache)) == {"notes.txt", *names[len(names) - left :]}


def test_the_cache_trims_itself_and_spares_an_entry_in_use(small_cache):
    favourite = cache.key("favourite")
    cache.fetch(favourite, lambda: b"built once")
    for number in range(30):
        for path in small_cache.iterdir():  # a minute passes
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        assert cache.fetch(favourite, lambda: b"built again") == b"built once"
        cache.fetch(cache.key(str(number)), lambda: bytes(ENTRY))
        assert sum(path.stat().st_size for path in small_cache.iterdir()) <= cache.MAX_BYTES


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ("0::/pod/job", {"pod/other/cpu.max": "100000 100000", "pod/job/cpu.max": "200000 50000"}, 4),
        ("5:memory:/job\n4:cpu,cpuacct:/job", version_1("cpu,cpuacct/job", 500000), 5),
        ("4:cpu,cpuacct:/seen/from/the/host", version_1("cpu,cpuacct", 200000), 2),
        ("4:cpu:/", version_1("cpu", -1), 16),
    ],
)
def test_usable_cores_honours_a_quota(groups, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups} if groups else files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(pool, "CGROUPS", tmp_path)
    monkeypatch.setattr(pool, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert pool.usable_cores() == cores


@pytest.mark.parametrize(
    ("cpu", "fma"),
    [
        (Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", 256), r"vfmadd\d+ps\s.*%zmm(\d+)"),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon", 64), r"fmla\s+v(\d+)\.4s"),
    ],
    ids=["avx512", "neon"],
)
def test_a_product_fills_the_vector_registers_of_other_processors(cpu, fma):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assembly = machine_code.compile_for(cpu, product.routine("float32", cpu.tile_bytes), assembly=True)
    assert len(set(re.findall(fma, assembly))) >= 24
