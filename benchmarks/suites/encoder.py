"""The pretrained all-MiniLM-L6-v2 in float32, from ids to sentence vectors. It is downloaded on first use.

The query has 12 tokens, short texts about 15, and mixed ones 8 to 256. A peer gets the texts sorted by length
and padded beforehand, in groups of several sizes. Fine-tuning is AdamW on all weights, without dropout, on
batches of 32 short texts of similar length. Its memory leaves out the parameters and the optimizer's state.
The last cases time single queries from two threads on one executor; "small" has 2 layers of width 128.
"""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import count, cycle
from typing import Any

import numpy as np

from benchmarks.case import MINIFLOW, TORCH, Case, Options, Side
from benchmarks.measures import MEMORY, Step

MODEL, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
LAYERS, WIDTH, INNER, VOCABULARY = 6, 384, 1536, 30522
BATCH, BUCKETS, RATE = 32, 2, 1e-5

ONNX_RUNTIME = Side("ONNX Runtime", "onnxruntime", rival=True)
OPENVINO = Side("OpenVINO", "openvino", rival=True)
ONE_ASKING = Side("one thread asks", "miniflow")

Texts = list[np.ndarray]  # of ids
Padded = dict[str, np.ndarray]


def cases(options: Options) -> Iterator[Case]:
    if options.device != "cpu":
        return
    query, peers = partial(texts, 1, 12, 0), {ONNX_RUNTIME: onnx_runtime, OPENVINO: openvino, TORCH: pytorch}
    for name, inputs, sizes in (
        ("one query", query, [1]),
        ("32 short texts", partial(texts, 32, 14, 0.45), [4, 8, 16]),
        ("32 mixed texts", partial(texts, 32, 36, 0.9), [1, 2, 4]),
    ):
        forms = {
            side: {f"groups of {size}": partial(in_groups, model, size) for size in sizes}
            for side, model in peers.items()
        }
        yield Case(name, inputs, {MINIFLOW: {"ragged": ragged}, **forms}, flops=flops)

    inputs = partial(texts, BATCH * BUCKETS, 14, 0.45)
    forms = {MINIFLOW: {"ragged": ragged_training}, TORCH: {"buckets": pytorch_training}}
    yield Case("fine-tuning step", inputs, forms, BUCKETS, flops=lambda given: 3 * flops(given) / BUCKETS)
    forms = forms | {MINIFLOW: {"ragged": partial(ragged_training, afresh=True)}}
    yield Case("fine-tuning memory", inputs, forms, BUCKETS, MEMORY)

    for name, build, queries in ("400 queries, small", small, 400), ("20 queries", minilm, 20):
        sides = {MINIFLOW: 2, ONE_ASKING: 1}
        yield Case(
            name, query, {side: {"threads": partial(asking, build, queries, n)} for side, n in sides.items()}
        )


def texts(number: int, median: int, spread: float) -> Texts:
    """Of log-normal lengths, shortest first."""
    rng = np.random.default_rng(0)
    lengths = np.clip(np.round(median * rng.lognormal(0, spread, number)), 8, 256).astype(int)
    return [rng.integers(1000, VOCABULARY, length) for length in sorted(lengths)]


def flops(given: Texts) -> float:
    per_token = 2 * WIDTH * (4 * WIDTH + 2 * INNER)
    return LAYERS * sum(len(text) * (per_token + 4 * len(text) * WIDTH) for text in given)


def groups(given: Texts, size: int) -> list[Texts]:
    return [given[start : start + size] for start in range(0, len(given), size)]


def minilm(mf: Any, ids: Any) -> Any:
    encoder = mf.pretrained.load(MODEL)
    return encoder.head(encoder(ids))


def small(mf: Any, ids: Any) -> Any:
    words = mf.layers.embedding(ids, [VOCABULARY, 128])
    return mf.layers.sequence_pool(mf.layers.transformer_encoder(words, 2, 2, act="gelu"))


def ragged(given: Texts, device: str, build: Callable[..., Any] = minilm) -> Step:
    import miniflow as mf

    with mf.Program(seed=0) as program:
        vectors = build(mf, mf.data("ids", [-1], "int64", lod_level=1))
    return partial(mf.Executor(device).run, program, {"ids": mf.LoDTensor.from_sequences(given)}, [vectors])


def asking(build: Callable[..., Any], queries: int, threads: int, given: Texts, device: str) -> Step:
    answer, pool = ragged(given, device, build), ThreadPoolExecutor(threads)

    def ask(times: int) -> Any:
        return [answer() for _ in range(times)][-1]

    return lambda: list(pool.map(ask, [queries // threads] * threads))[-1]


def padded(group: Texts) -> Padded:
    mask = np.arange(len(group[-1])) < np.array([len(text) for text in group])[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(group)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def in_groups(load: Callable[[], Callable[[Padded], np.ndarray]], size: int, given: Texts, _: str) -> Step:
    model, feeds = load(), [padded(group) for group in groups(given, size)]
    masks = [feed["attention_mask"][:, None].astype(np.float32) for feed in feeds]

    def step() -> list[np.ndarray]:
        sums = np.concatenate([mask @ model(feed) for mask, feed in zip(masks, feeds, strict=True)])[:, 0]
        return [sums / np.linalg.norm(sums, axis=1, keepdims=True)]

    return step


def exported() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(*EXPORTED)


@cache
def onnx_runtime() -> Callable[[Padded], np.ndarray]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(exported(), options)
    return lambda feed: session.run(None, feed)[0]


@cache
def openvino() -> Callable[[Padded], np.ndarray]:
    sys.modules["openvino_telemetry"] = None  # so that it reports nothing to its maker
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(exported(), "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def torch_model() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.BertModel.from_pretrained(MODEL, add_pooling_layer=False).eval()


@cache
def pytorch() -> Callable[[Padded], np.ndarray]:
    import torch

    model = torch.inference_mode()(torch_model())
    return lambda feed: model(**{name: torch.from_numpy(x) for name, x in feed.items()})[0].numpy()


def targets() -> np.ndarray:
    """The loss draws each vector towards one of these."""
    return np.random.default_rng(0).standard_normal((BATCH, WIDTH), np.float32)


def ragged_training(given: Texts, device: str, afresh: bool = False) -> Step:
    """`afresh` gives the first step's memory back, as PyTorch does, so that later ones show all theirs."""
    import miniflow as mf

    with mf.Program() as program:
        error = minilm(mf, mf.data("ids", [-1], "int64", lod_level=1)) - mf.data("target", [-1, WIDTH])
        mf.optimizer.AdamW(RATE).minimize(loss := mf.layers.mean(error * error))
    feeds = cycle(
        {"ids": mf.LoDTensor.from_sequences(ids), "target": targets()} for ids in groups(given, BATCH)
    )
    executor, steps = mf.Executor(device), count()

    def step() -> list[Any]:
        runner = mf.Executor(device, executor.scope) if afresh and not next(steps) else executor
        return runner.run(program, next(feeds), [loss])

    return step


def pytorch_training(given: Texts, _: str) -> Step:
    import torch

    model, target = torch_model(), torch.from_numpy(targets())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    feeds = cycle(
        {name: torch.from_numpy(x) for name, x in padded(ids).items()} for ids in groups(given, BATCH)
    )

    def step() -> list[Any]:
        feed = next(feeds)
        sums = (feed["attention_mask"][:, None].float() @ model(**feed)[0])[:, 0]
        loss = torch.nn.functional.mse_loss(torch.nn.functional.normalize(sums), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss]

    return step
