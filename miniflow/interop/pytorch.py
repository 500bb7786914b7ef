"""PyTorch tensors, nested ones included, and DLPack capsules to rows and offsets, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from miniflow.core.dtypes import Array
from miniflow.core.errors import InvalidError, WrongTypeError
from miniflow.core.lod import LoD, frozen, lengths_of, offsets_of, ranges, show
from miniflow.core.optional import optional

_CUDA = (2, 13)  # DLPack's codes for device memory and managed memory


def from_dlpack(value: Any) -> Array:
    """A NumPy or CuPy view of another library's array."""
    try:
        xp = optional("cupy", "taking CUDA memory") if value.__dlpack_device__()[0] in _CUDA else np
        return xp.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise WrongTypeError(f"cannot take a {type(value).__name__} through DLPack: {error}") from error


def from_torch(tensor: Any) -> tuple[Array, LoD]:
    torch = optional("torch", "reading PyTorch tensors")
    if not isinstance(tensor, torch.Tensor):
        raise WrongTypeError(f"expected a PyTorch tensor, but got a {type(tensor).__name__}")
    rows, lod = packed(tensor)
    if rows.is_cpu and rows.layout == torch.strided and rows.dtype in (torch.float32, torch.float64):
        return rows.numpy(force=True), lod  # the same view as below, sooner
    rows = rows.detach().resolve_conj().resolve_neg()
    return from_dlpack(rows.float() if rows.dtype == torch.bfloat16 else rows), lod  # NumPy has no bfloat16


def packed(tensor: Any) -> tuple[Any, LoD]:
    """A tensor's rows, back to back, as a plain tensor that autograd can follow."""
    if not tensor.is_nested:
        return tensor, ()
    torch = optional("torch", "reading PyTorch tensors")
    if tensor.layout != torch.jagged:
        parts = tensor.unbind()
        if not parts or not parts[0].dim() or len({part.shape[1:] for part in parts}) > 1:
            raise InvalidError("expected a nested tensor whose parts differ only in their first axis")
        return torch.cat(parts), (frozen(offsets_of([len(part) for part in parts])),)
    if isinstance(tensor.shape[1], int):
        raise InvalidError(f"expected axis 1 to be the ragged one, but the shape is {list(tensor.shape)}")
    rows, bounds = tensor.values(), tensor.offsets().cpu().numpy().astype(np.int64)
    starts = bounds[:-1]
    lengths = lengths_of(bounds) if tensor.lengths() is None else tensor.lengths().cpu().numpy()
    if len(lengths) != len(starts) or ((starts < 0) | (lengths < 0) | (lengths > len(rows) - starts)).any():
        found = f"starts {show(starts)} and lengths {show(lengths)}"
        raise InvalidError(
            f"the sequences of a nested tensor must lie in its {len(rows)} rows, not at {found}"
        )
    offsets = frozen(offsets_of(lengths))
    if (starts - offsets[:-1] != bounds[0]).any():  # a view with gaps
        rows = rows.index_select(0, torch.from_numpy(ranges(starts, offsets)).to(rows.device))
    elif offsets[-1] != len(rows):
        rows = rows[bounds[0] : bounds[0] + offsets[-1]]
    return rows, (offsets,)


def to_torch(data: Array, lod: LoD) -> Any:
    torch = optional("torch", "making PyTorch tensors")
    if not isinstance(data, np.ndarray):
        return nested(torch.from_dlpack(data), lod)
    # PyTorch has no read-only tensors, negative strides or foreign byte order.
    if not data.flags.writeable or not data.dtype.isnative or min(data.strides, default=0) < 0:
        data = data.astype(data.dtype.newbyteorder("="), order="C")
    return nested(torch.from_numpy(data), lod)


def nested(rows: Any, lod: LoD, peers: Iterable[Any] = ()) -> Any:
    """The inverse of `packed`.

    PyTorch combines two jagged tensors only if they share one offsets tensor. So the result reuses that of a
    tensor in `peers`, if one has the same offsets.
    """
    if not lod:
        return rows
    if len(lod) > 1:
        raise InvalidError(
            f"a PyTorch nested tensor has one ragged axis, but this tensor has {len(lod)} levels of LoD; "
            "keep the innermost with LoDTensor(tensor.data, tensor.lod[-1:])"
        )
    torch = optional("torch", "making PyTorch tensors")
    lengths, offsets = lengths_of(lod[0]), torch.tensor(lod[0], device=rows.device)
    for peer in peers:
        gapless = torch.is_tensor(peer) and peer.layout == torch.jagged and peer.lengths() is None
        if gapless and peer.device == rows.device and peer.offsets().equal(offsets):
            offsets = peer.offsets()
            break
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(rows, offsets, min_seqlen=shortest, max_seqlen=longest)
