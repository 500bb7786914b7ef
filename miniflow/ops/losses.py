"""Losses."""

from miniflow.core.dims import ONE, agree
from miniflow.core.dtypes import FLOATS
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.grad import GradContext, Grads
from miniflow.core.inference import refuse_mistake, side_outputs
from miniflow.core.op import op
from miniflow.core.variable import Variable
from miniflow.ops.checks import (
    Finite,
    Int64,
    Probability,
    axis_of,
    integers,
    rank,
    same_dtype,
    same_shape,
    twin,
)


@op
def rank_loss(label: Variable, left: Variable, right: Variable) -> Variable:
    """RankNet's loss for pairs: `log(1 + exp(o)) - Label * o`, where `o = Left - Right`.

    Label is 1 where Left should rank higher, 0 where Right should, and 0.5 for a tie.
    """
    same_dtype(label, left, right)
    return left.like(same_shape(left, right, label))


rank_loss.grad_maker(twin("Label", "Left", "Right"))


@op
def margin_rank_loss(label: Variable, x1: Variable, x2: Variable, margin: Finite = 0.0) -> Variable:
    """`max(0, margin - Label * (X1 - X2))`. Label is 1 where X1 should rank higher, and -1 where X2 should.

    Also outputs Activated, which is 1 where the loss is above 0 and else 0.
    """
    same_dtype(label, x1, x2)
    dims = same_shape(x1, x2, label)
    side_outputs(Activated=x1.like(dims))
    return x1.like(dims)


@op
def sigmoid_cross_entropy_with_logits(
    x: Variable, label: Variable, ignore_index: Int64 = -100, normalize: bool = False
) -> Variable:
    """`log(1 + exp(X)) - X * Label` for each element, and 0 where Label is `ignore_index`.

    `normalize` divides by the number of elements that are not ignored.
    """
    same_dtype(x, label)
    return x.like(same_shape(x, label))


# Not derived: the exact derivative is cheaper than that of the series which computes the loss.
sigmoid_cross_entropy_with_logits.grad_maker(twin("X", "Label"))


@op(outputs=["Loss"], no_grad=["Weight"])
def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: Int64 = -100,
    axis: int = -1,
    weight: Variable | None = None,
    label_smoothing: Probability = 0.0,
) -> Variable:
    """`-log(softmax(Logits))` at each label. Also outputs Softmax, through which no gradient flows.

    Label holds class numbers, in the shape of Logits with a size of 1 at `axis` or without that axis, and
    the loss has its shape. A label of `ignore_index` has no loss. With `soft_label`, Label holds a weight
    for every logit instead, and the loss has a size of 1 at `axis`.

    As in PyTorch, `label_smoothing` spreads that share of each label evenly over all classes, and each
    class's term is then multiplied by its entry of Weight, which is [C].
    """
    same_dtype(logits, weight)
    axis = axis_of(logits, axis)
    if weight is not None:
        agree(logits.dims[axis], rank(weight, 1)[0])
    dims = [*logits.dims[:axis], ONE, *logits.dims[axis + 1 :]]
    if soft_label:
        if ignore_index != -100:
            refuse_mistake("ignore_index is for class numbers; with soft_label, give such a row weights of 0")
        same_dtype(logits, label)
        dims = [ONE if index == axis else dim for index, dim in enumerate(same_shape(logits, label))]
    elif label.dtype in FLOATS:
        raise WrongTypeError(f"expected integer labels, but got {label!r}; for weights pass soft_label=True")
    else:
        integers(label)
        if len(label.dims) < len(dims):
            del dims[axis]
        pairs = list(zip(dims, label.dims, strict=False))
        if len(dims) != len(label.dims) or any(len({a.size, b.size} - {None}) > 1 for a, b in pairs):
            raise InvalidError(f"expected one label for each distribution in {logits!r}, but got {label!r}")
        dims = [agree(*pair) for pair in pairs]
    side_outputs(Softmax=logits.like())
    return logits.like(dims)


# Not derived: Softmax spares it every `exp`.
@softmax_with_cross_entropy.grad_maker
def _(g: GradContext) -> Grads:
    reads = ["Softmax", "Label", "Weight"]
    return g.grad_op(wrt=g.wanted, reads=[*reads, "Logits"] if g.wants("Label") else reads)
