"""Training on a GPU: finding it, filling it, and moving an audit's tensors to it."""

import io
import pickle
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from dpaudit.core.errors import AuditError

T = TypeVar("T")

_BYTES_PER_NUMBER = 48  # In double precision, with room for the copies that a step makes.
_CONTEXT_BYTES = 1 << 29  # An allowance for what CUDA itself takes in each process.
_LARGEST_BLOCK = 4096  # Beyond this a GPU is no busier, and an interrupted block loses more.


def checked(name: str, remote: bool = False) -> str:
    """`name` if it is "cpu", or a CUDA device that is here or that `remote` workers may have."""
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise AuditError(f"device: should be cpu, cuda or cuda:N (got {name!r}).")
    if kind == "cuda" and not remote and int(index or 0) >= (count := torch.cuda.device_count()):
        why = f"has {count} GPU(s)" if torch.version.cuda else "has a PyTorch built without CUDA"
        raise AuditError(f"device: there is no {name}: this machine {why}. Use --device cpu.")
    return name


def free_bytes(name: str) -> int:
    return torch.cuda.mem_get_info(checked(name))[0]


def block_size(numbers_per_run: int, models: int, free: int, sharers: int = 1) -> int:
    """The most runs, as a power of two, that fit in half of one process's part of `free` bytes."""
    part = (free - (sharers - 1) * _CONTEXT_BYTES) // sharers
    if (runs := part // (2 * _BYTES_PER_NUMBER * numbers_per_run)) <= 0:
        shared = f", which {sharers} of Dask's threads share" if sharers > 1 else ""
        raise AuditError(
            f"device: one model does not fit in the GPU's {free / 2**30:.1f} GiB of free "
            f"memory{shared}. Use a smaller mechanism.batch_size, or --device cpu."
        )
    return min(1 << runs.bit_length() - 1, _LARGEST_BLOCK, 1 << (models - 1).bit_length())


def moved(value: T, device: str) -> T:
    """A copy with every tensor on `device`, those in modules and in users' closures included."""
    tensors: dict[int, tuple[Tensor, Tensor]] = {}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, found: Any) -> int | None:
            if not isinstance(found, Tensor):
                return None
            if id(found) not in tensors:
                copy = found.detach().to(device)
                if isinstance(found, nn.Parameter):
                    copy = nn.Parameter(copy, found.requires_grad)
                tensors[id(found)] = found, copy  # Holding the original keeps its id its own.
            return id(found)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: int) -> Tensor:
            return tensors[key][1]

    Packer(packed := io.BytesIO()).dump(value)
    return Unpacker(io.BytesIO(packed.getvalue())).load()
