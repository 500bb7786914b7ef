"""How a user's op and a built-in op share a name, so that a new built-in op breaks no program.

If both are named `x`, the name "x" means the user's op, whose type is then "user.x". The name "miniflow.x"
always means the built-in op.
"""

USER, BUILT_IN = "user.", "miniflow."

# The ops of version 0.1.0. Saved files name them without a prefix, so no user's op may have these names.
RESERVED = frozenset(
    """
    adagrad adam add_n add_position_encoding argmax assign_like c_allreduce_mean c_allreduce_sum
    c_average_gradients c_sync_state cast clip clip_by_global_norm concat cos cos_sim crf_decoding dropout
    elementwise_add elementwise_div elementwise_mul elementwise_sub exp fill_constant fill_like gather gelu
    gru increment layer_norm linear_chain_crf lod_reset log lookup_table lstm margin_rank_loss matmul mean
    merge_rows momentum mv rank_loss reduce_max reduce_mean reduce_sum relu reshape scale sequence_attention
    sequence_concat sequence_conv sequence_enumerate sequence_erase sequence_expand sequence_expand_as
    sequence_log_softmax sequence_mask sequence_pad sequence_pool sequence_rank_loss sequence_reshape
    sequence_reverse sequence_slice sequence_softmax sequence_topk sequence_unpad sgd sigmoid
    sigmoid_cross_entropy_with_logits slice softmax softmax_with_cross_entropy sqrt squared_l2_norm
    stop_gradient tanh transpose
    """.split()  # noqa: SIM905
)
