"""Data-parallel training on MPI: `mpiexec -n 2 python train.py`."""

from miniflow.distributed.mixing import declare_mixing
from miniflow.distributed.training import DataParallel, data_parallel
from miniflow.distributed.world import local_rank, rank, world_size
from miniflow.ops.collective import all_gather, per_rank, row_offset

__all__ = [
    "DataParallel",
    "all_gather",
    "data_parallel",
    "declare_mixing",
    "local_rank",
    "per_rank",
    "rank",
    "row_offset",
    "world_size",
]
