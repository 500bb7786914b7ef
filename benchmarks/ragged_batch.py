"""One ragged batch, from which the cases of the ragged ops draw their inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import JAX, Case, Form
from benchmarks.data import Ragged
from benchmarks.op_case import Function, Inputs, op_case

SURE = {"mode": "promise_in_bounds"}  # what JAX may assume of an index
UNIQUE = SURE | {"unique_indices": True}
SORTED = SURE | {"indices_are_sorted": True}


@dataclass(frozen=True)
class Batch:
    label: str
    lengths: np.ndarray
    width: int
    device: str
    dtype: str = "float32"
    compiled: bool = False  # does torch.compile take part?

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    def normal(self, *shape: int, seed: int = 0) -> np.ndarray:
        return np.random.default_rng([seed, *shape]).standard_normal(shape, self.dtype)

    def ragged(self, *row: int) -> Ragged:
        return Ragged(self.normal(self.rows, *row, seed=1), self.lengths)

    def ids(self, vocabulary: int) -> Ragged:
        return Ragged(np.random.default_rng(0).integers(vocabulary, size=self.rows), self.lengths)

    def case(
        self,
        op: str,
        inputs: Callable[[], Inputs],
        *,
        wrt: Sequence[str] = ("x",),
        miniflow: Function,
        torch: Mapping[str, Function],
        jax: Mapping[str, Function],
        compiled: str = "",
    ) -> Case:
        """`compiled` names the PyTorch form that suits torch.compile, if one does."""
        case = op_case(
            f"{op}, {self.label}",
            inputs,
            self.device,
            wrt=wrt,
            miniflow=miniflow,
            torch=torch,
            jax=jax,
            compiled={compiled: torch[compiled]} if compiled and self.compiled else {},
        )
        in_dtype = {name: partial(_in_dtype, self.dtype, form) for name, form in case.forms[JAX].items()}
        return replace(case, forms={**case.forms, JAX: in_dtype})


def _in_dtype(dtype: str, form: Form, inputs: Inputs, device: str) -> Any:
    """JAX has float64 only in a mode that also widens its indices, so the mode is on only where needed."""
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    return form(inputs, device)


def indexed(x: Ragged, cotangent: np.ndarray | None = None, **more: Any) -> Inputs:
    """X, with the index arrays that stand in for its LoD."""
    indices = {"segments": x.segments, "lengths": x.lengths, "offsets": x.offsets}
    return {"x": x, "cotangent": cotangent, **indices, **more}


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Consecutive integers from each start on, joined."""
    return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())


def padded_sources(x: Ragged) -> np.ndarray:
    """For each place in [B, T], its row of X; the padding points one past the last."""
    steps = np.arange(x.lengths.max())
    return np.where(steps < x.lengths[:, None], x.offsets[:-1, None] + steps, len(x.data))
