"""Data-parallel training on MPI: `mpiexec -n 2 python train.py`."""

from miniflow.distributed.training import DataParallel, data_parallel
from miniflow.distributed.world import local_rank, rank, world_size

__all__ = ["DataParallel", "data_parallel", "local_rank", "rank", "world_size"]
