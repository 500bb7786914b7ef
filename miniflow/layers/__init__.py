"""Every op as a typed function, and the composites that own parameters."""

from miniflow.layers.dense import embedding, fc
from miniflow.layers.maths import *  # noqa: F403
from miniflow.layers.models import *  # noqa: F403
from miniflow.layers.ragged import *  # noqa: F403
from miniflow.ops.basic import add_n, fill_constant, fill_like, mean, reshape
from miniflow.ops.elementwise import elementwise_add, elementwise_div, elementwise_mul, elementwise_sub, scale
from miniflow.ops.linalg import cos_sim, matmul, mv
from miniflow.ops.lookup import gather, lookup_table
from miniflow.ops.losses import rank_loss
from miniflow.ops.sequence import add_position_encoding, sequence_pool, sequence_softmax
from miniflow.ops.sequence_edit import sequence_erase
