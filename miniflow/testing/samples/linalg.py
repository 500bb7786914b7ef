import numpy as np

from miniflow.testing import Sample, Value, floats, ragged, reference


@reference("mv", Sample(ragged(floats(7, 5)), floats(5)), Sample(floats(4, 19), floats(19)))
def mv(x: Value, vec: Value) -> object:
    return x.like(x @ vec)


@reference(
    "matmul",
    Sample(ragged(floats(7, 4)), floats(4, 5)),
    Sample(floats(4, 3), floats(5, 4), trans_x=True, trans_y=True),
    Sample(floats(2, 1, 3, 4), floats(3, 5, 4), trans_y=True),
    Sample(floats(4), floats(2, 4, 3)),
)
def matmul(x: Value, y: Value, trans_x: bool, trans_y: bool) -> object:
    return (x.mT if trans_x and x.ndim > 1 else x) @ (y.mT if trans_y and y.ndim > 1 else y)


@reference(
    "cos_sim", Sample(ragged(floats(7, 3)), ragged(floats(7, 3))), Sample(floats(4, 19), floats(1, 19))
)
def cos_sim(x: Value, y: Value) -> object:
    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a * b).sum(axis=tuple(range(1, a.ndim)))[:, None]

    x_norm, y_norm = np.sqrt(dot(x, x)), np.sqrt(dot(y, y))
    cosine = np.where(x_norm * y_norm == 0, 0, dot(x, y) / (x_norm * y_norm))
    return {"Out": x.like(cosine), "XNorm": x_norm, "YNorm": y_norm}
