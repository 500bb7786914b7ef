"""The ops and layers that treat a tensor as plain numbers, whatever its LoD."""

from miniflow.layers.dense import dropout, layer_norm
from miniflow.ops.activations import clip, cos, exp, gelu, log, relu, sigmoid, sqrt, tanh

__all__ = ["clip", "cos", "dropout", "exp", "gelu", "layer_norm", "log", "relu", "sigmoid", "sqrt", "tanh"]
