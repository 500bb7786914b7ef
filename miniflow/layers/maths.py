"""The ops and layers that treat a tensor as plain numbers, whatever its LoD."""

from miniflow.layers.dense import dropout, layer_norm
from miniflow.ops.activations import clip, cos, exp, gelu, log, relu, sigmoid, sqrt, tanh
from miniflow.ops.axes import cast, slice, stop_gradient, transpose
from miniflow.ops.clipping import squared_l2_norm
from miniflow.ops.losses import (
    margin_rank_loss,
    sigmoid_cross_entropy_with_logits,
    softmax_with_cross_entropy,
)
from miniflow.ops.normalization import softmax
from miniflow.ops.reductions import argmax, reduce_max, reduce_mean, reduce_sum

__all__ = [
    "argmax",
    "cast",
    "clip",
    "cos",
    "dropout",
    "exp",
    "gelu",
    "layer_norm",
    "log",
    "margin_rank_loss",
    "reduce_max",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "slice",
    "softmax",
    "softmax_with_cross_entropy",
    "sqrt",
    "squared_l2_norm",
    "stop_gradient",
    "tanh",
    "transpose",
]
