"""Losses that are composed of other ops."""

import math
from numbers import Integral, Real

from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.leaves import constant
from miniflow.core.operands import Operand
from miniflow.core.program import current_program
from miniflow.core.variable import Variable
from miniflow.layers.arrays import where
from miniflow.layers.random import randint_like
from miniflow.ops.axes import drop_lod, stop_gradient
from miniflow.ops.basic import fill_constant, fill_like
from miniflow.ops.checks import column, integers, rank, same_shape
from miniflow.ops.concat import concat
from miniflow.ops.linalg import matmul
from miniflow.ops.lookup import gather
from miniflow.ops.losses import softmax_with_cross_entropy
from miniflow.ops.reductions import logsumexp


def _check_variables(**inputs: object) -> None:
    for name, given in inputs.items():
        if not isinstance(given, Variable):
            raise WrongTypeError(f"{name} must be a variable, but got {type(given).__name__}")


def cross_entropy(
    logits: Variable,
    label: Variable,
    *,
    weight: Operand | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    axis: int = -1,
) -> Variable:
    """The mean of `softmax_with_cross_entropy` over the labels that are not ignored; 0 if there are none.

    As in PyTorch, it takes logits, a float `label` holds a probability for each class, and with a `weight`
    for each class, a class number counts that much in the mean.
    """
    _check_variables(logits=logits, label=label)
    with current_program(logits, label, weight):
        weights = weight if weight is None or isinstance(weight, Variable) else constant(weight, logits.dtype)
        soft = label.dtype in FLOATS
        losses = softmax_with_cross_entropy(logits, label, soft, ignore_index, axis, weights, label_smoothing)
        counts = fill_like(losses, 1) if soft else (label != ignore_index).astype(logits.dtype)
        if weights is not None and not soft:
            counts = counts * stop_gradient(weights)[where(counts > 0, label, 0)]
        total = counts.sum()
        return losses.sum() / where(total == 0, 1, total)


def contrastive_loss(query: Variable, document: Variable, temperature: Variable | float = 1.0) -> Variable:
    """InfoNCE with in-batch negatives, [N, 1]: the cross-entropy of picking row i of `document` for query i.

    Both are [N, D]. A score is two rows' product over `temperature`; for cosines, `l2_normalize` them.
    """
    _check_variables(query=query, document=document)
    if not (
        isinstance(temperature, Variable) or (isinstance(temperature, Real) and 0 < temperature < math.inf)
    ):
        raise InvalidError(f"temperature must be a variable or a number above 0, but is {temperature!r}")
    with current_program(query, document, temperature):
        same_shape(query, document)
        rank(query, 2)
        query = (query / temperature).astype(query.dtype)
        own = (query * document).sum(axis=1, keepdims=True)
        return logsumexp(matmul(query, drop_lod(document), trans_y=True), 1, keep_dim=True) - own


def sampled_softmax_loss(
    x: Variable, table: Variable, label: Variable, num_samples: int, bias: Variable | None = None
) -> Variable:
    """An estimate of the cross-entropy of the logits `x @ table.T + bias`, [N, 1], from a sample of classes.

    `x` is [N, D], `table` [C, D], `bias` [C], and `label` [N] or [N, 1]. Each run draws `num_samples` classes
    uniformly, with replacement, as every row's negatives; a row skips its own label. Each stands for
    `C / num_samples` classes. The gradients of `table` and `bias` are sparse.
    """
    _check_variables(x=x, table=table, label=label)
    classes = rank(table, 2)[0].size
    if not classes or not isinstance(num_samples, Integral) or num_samples < 1:
        wanted = "a table of fixed height, and a whole number of samples from 1 up"
        raise InvalidError(f"expected {wanted}, but got {table!r} and {num_samples!r}")
    with current_program(x, table, label, bias):
        rank(x, 2)
        column(label)
        integers(label)
        label = label.reshape(-1, 1).astype("int64")
        drawn = randint_like(fill_constant([num_samples], 0), classes)
        own = (x * gather(table, label)).sum(axis=1, keepdims=True)
        others = matmul(x, gather(table, drawn), trans_y=True) + math.log(classes / num_samples)
        if bias is not None:
            if bias.shape != (classes,):
                raise InvalidError(f"expected a bias of shape [{classes}], but got {bias!r}")
            own, others = own + bias[label], others + bias[drawn]
        logits = concat([own, where(label == drawn, -math.inf, others)], axis=1)
        return softmax_with_cross_entropy(logits, fill_like(label, 0))
