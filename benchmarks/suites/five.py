"""Five ranking ops in float32, forward plus backward, fetching the output and the gradients.

Small is 48 rows; medium and large are 2 MB and 60 MB of input. Rows are 128 wide where they have a width.
A GPU also gets a huge input of 240 MB, since much of the large one fits its cache.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import CUDNN, Case, Options
from benchmarks.data import Ragged, cut, long_tailed, normals, position_encoding
from benchmarks.op_case import Inputs, op_case
from benchmarks.segments import jax_softmax, reduce_softmax, scatter_softmax

WIDTH = 128
ALPHA = WIDTH**0.5
SIZES = {"small": 0, "medium": 2_000_000, "large": 60_000_000, "huge": 240_000_000}  # bytes


def cases(options: Options) -> Iterator[Case]:
    for op in cos_sim, cos_sim_one_row, mv, sequence_softmax, ragged_positions, dense_positions, rank_loss:
        for size in SIZES:
            if size != "huge" or options.device != "cpu":
                yield op(size, options.device)
    if options.device != "cpu":
        yield softmax_case("4,096 sequences", partial(many_sequences, 4096), options.device)


def count_rows(size: str, floats_per_row: int) -> int:
    return max(48, SIZES[size] // (4 * floats_per_row))


def sequences(size: str, *width: int) -> dict[str, Any]:
    shape = (count_rows(size, *width or [1]), *width)
    inputs = normals(x=shape, cotangent=shape)
    x = cut(np.random.default_rng(1), inputs["x"], mean=8 if size == "small" else 50)
    return inputs | {"x": x, "segments": x.segments, "lengths": x.lengths}


def many_sequences(count: int) -> dict[str, Any]:
    lengths = long_tailed(np.random.default_rng(1), count, 50)
    inputs = normals(x=(lengths.sum(),), cotangent=(lengths.sum(),))
    x = Ragged(inputs["x"], lengths)
    return inputs | {"x": x, "segments": x.segments, "lengths": lengths}


def torch_cosine(torch: Any, x: Any, y: Any) -> Any:
    dots = x @ y.T if len(y) == 1 else (x * y).sum(1, keepdim=True)
    return dots / (torch.linalg.vector_norm(x, dim=1) * torch.linalg.vector_norm(y, dim=1))[:, None]


def summed_cosine(_: Any, x: Any, y: Any) -> Any:
    return ((x * y).sum(1) / ((x * x).sum(1) * (y * y).sum(1)) ** 0.5)[:, None]


def dotted_cosine(jax: Any, x: Any, y: Any) -> Any:
    dot = jax.numpy.vecdot
    return ((x @ y[0] if len(y) == 1 else dot(x, y)) * jax.lax.rsqrt(dot(x, x) * dot(y, y)))[:, None]


def cos_sim(size: str, device: str, paired: bool = True) -> Case:
    n = count_rows(size, (1 + paired) * WIDTH)
    return op_case(
        f"cos_sim, {'paired' if paired else 'one-row Y'}, {size}",
        partial(normals, x=(n, WIDTH), y=(n if paired else 1, WIDTH), cotangent=(n, 1)),
        device,
        wrt=["x", "y"],
        miniflow=lambda L, x, y: L.cos_sim(x, y),
        torch={"built in": lambda torch, x, y: torch.cosine_similarity(x, y)[:, None], "norms": torch_cosine},
        compiled={"sums": summed_cosine},
        jax={"sums": summed_cosine, "dots": dotted_cosine},
    )


def cos_sim_one_row(size: str, device: str) -> Case:
    return cos_sim(size, device, paired=False)


def mv(size: str, device: str) -> Case:
    n = count_rows(size, WIDTH)
    forms = {"product": lambda _, x, vec: x @ vec, "sums": lambda _, x, vec: (x * vec).sum(1)}
    return op_case(
        f"mv, {size}",
        partial(normals, x=(n, WIDTH), vec=(WIDTH,), cotangent=(n,)),
        device,
        wrt=["x", "vec"],
        miniflow=lambda L, x, vec: L.mv(x, vec),
        torch={"mv": lambda torch, x, vec: torch.mv(x, vec)},
        compiled=forms,
        jax=forms,
    )


def sequence_softmax(size: str, device: str) -> Case:
    """With a call for each sequence, cuDNN would take seconds for one step on the larger sizes."""
    return softmax_case(size, partial(sequences, size), device, cudnn=SIZES[size] < SIZES["large"])


def softmax_case(size: str, inputs: Callable[[], Inputs], device: str, cudnn: bool = True) -> Case:
    return op_case(
        f"sequence_softmax, {size}",
        inputs,
        device,
        wrt=["x"],
        miniflow=lambda L, x: L.sequence_softmax(x),
        torch={"scatter": scatter_softmax, "segment_reduce": reduce_softmax},
        compiled={"scatter": scatter_softmax},
        jax={"segments": jax_softmax},
        variants={CUDNN: {"library": "cudnn"}} if cudnn and device != "cpu" else None,
    )


def ragged_positions(size: str, device: str) -> Case:
    def inputs() -> Inputs:
        made = sequences(size, WIDTH)
        return made | {
            "positions": made["x"].positions,
            "table": position_encoding(max(made["lengths"]), WIDTH),
        }

    return op_case(
        f"add_position_encoding, ragged, {size}",
        inputs,
        device,
        wrt=["x"],
        miniflow=lambda L, x: L.add_position_encoding(x, alpha=ALPHA, beta=1.0),
        torch={"table": lambda _, x, table, positions: table.index_select(0, positions).add_(x, alpha=ALPHA)},
        compiled={"table": lambda _, x, table, positions: ALPHA * x + table[positions]},
        jax={"table": lambda _, x, table, positions: ALPHA * x + table.at[positions].get(mode="clip")},
    )


def dense_positions(size: str, device: str) -> Case:
    length = 12 if size == "small" else 50
    shape = (count_rows(size, WIDTH) // length, length, WIDTH)
    return op_case(
        f"add_position_encoding, dense, {size}",
        lambda: normals(x=shape, cotangent=shape) | {"table": position_encoding(length, WIDTH)},
        device,
        wrt=["x"],
        miniflow=lambda L, x: L.add_position_encoding(x, alpha=ALPHA, beta=1.0),
        torch={"table": lambda _, x, table: table.add(x, alpha=ALPHA)},
        jax={"table": lambda _, x, table: ALPHA * x + table},
    )


def torch_logits(torch: Any, label: Any, left: Any, right: Any) -> Any:
    return torch.nn.functional.binary_cross_entropy_with_logits(left - right, label, reduction="none")


def torch_softplus(torch: Any, label: Any, left: Any, right: Any) -> Any:
    margin = left - right
    return torch.nn.functional.softplus(margin).addcmul(label, margin, value=-1)


def jax_softplus(jax: Any, label: Any, left: Any, right: Any) -> Any:
    return jax.nn.softplus(left - right) - label * (left - right)


def rank_loss(size: str, device: str) -> Case:
    shape = (count_rows(size, 3), 1)

    def inputs() -> Inputs:
        label = np.random.default_rng(1).choice(np.array([0, 0.5, 1], np.float32), shape)
        return normals(left=shape, right=shape, cotangent=shape) | {"label": label}

    return op_case(
        f"rank_loss, {size}",
        inputs,
        device,
        wrt=["left", "right"],
        miniflow=lambda L, label, left, right: L.rank_loss(label, left, right),
        torch={"with logits": torch_logits, "softplus": torch_softplus},
        jax={"softplus": jax_softplus},
    )
