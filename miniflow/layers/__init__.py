"""Every op as a typed function, and the composites that own parameters."""

from miniflow.layers.arrays import (
    abs,
    assign,
    erf,
    floor,
    isnan,
    log1p,
    maximum,
    minimum,
    pow,
    scatter_add,
    sign,
    sin,
    split,
    stack,
    take_along_axis,
    where,
)
from miniflow.layers.attention import (
    multi_head_attention,
    sequence_attention,
    transformer_encoder,
    transformer_encoder_layer,
)
from miniflow.layers.dense import embedding, fc, layer_norm, prelu
from miniflow.layers.losses import contrastive_loss, cross_entropy, sampled_softmax_loss
from miniflow.layers.norms import batch_norm, rms_norm
from miniflow.layers.ragged import sequence_conv, sequence_first_step, sequence_last_step, sequence_pad
from miniflow.layers.random import dropout, normal_like, randint_like, uniform_like
from miniflow.layers.recurrent import dynamic_gru, dynamic_lstm
from miniflow.loops import beam_search, scan
from miniflow.ops.activations import clip, cos, exp, gelu, log, relu, sigmoid, sqrt, tanh
from miniflow.ops.axes import cast, drop_lod, stop_gradient, transpose
from miniflow.ops.axiswise import cumsum, l2_normalize, log_softmax, topk
from miniflow.ops.basic import add_n, fill_constant, fill_like, mean, reshape
from miniflow.ops.clipping import squared_l2_norm
from miniflow.ops.concat import concat, sequence_concat
from miniflow.ops.crf import crf_decoding, linear_chain_crf
from miniflow.ops.ctc import ctc_greedy_decoder, ctc_loss
from miniflow.ops.edit_distance import edit_distance
from miniflow.ops.elementwise import elementwise_add, elementwise_div, elementwise_mul, elementwise_sub, scale
from miniflow.ops.indexing import one_hot, slice
from miniflow.ops.linalg import cos_sim, matmul, mv
from miniflow.ops.logic import (
    equal,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    logical_and,
    logical_not,
    logical_or,
    not_equal,
)
from miniflow.ops.lookup import gather, lookup_table
from miniflow.ops.losses import (
    margin_rank_loss,
    rank_loss,
    sigmoid_cross_entropy_with_logits,
    softmax_with_cross_entropy,
)
from miniflow.ops.metrics import auc, ndcg, reciprocal_rank
from miniflow.ops.normalization import softmax
from miniflow.ops.padding import sequence_mask, sequence_unpad
from miniflow.ops.positions import (
    sequence_argsort,
    sequence_cumsum,
    sequence_filter,
    sequence_gather,
    sequence_lengths,
    sequence_positions,
    sequence_shift,
)
from miniflow.ops.ranking import sequence_log_softmax, sequence_rank_loss, sequence_topk
from miniflow.ops.rectifiers import elu, leaky_relu, silu, softplus
from miniflow.ops.recurrent import gru, lstm
from miniflow.ops.reductions import argmax, argmin, logsumexp, reduce_max, reduce_mean, reduce_min, reduce_sum
from miniflow.ops.rotary import rotary_encoding
from miniflow.ops.sequence import add_position_encoding, sequence_pool, sequence_softmax
from miniflow.ops.sequence_edit import (
    lod_reset,
    sequence_erase,
    sequence_reshape,
    sequence_reverse,
    sequence_slice,
)
from miniflow.ops.sequence_expand import sequence_expand, sequence_expand_as
from miniflow.ops.sequence_matmul import sequence_matmul
from miniflow.ops.sequence_window import sequence_enumerate
