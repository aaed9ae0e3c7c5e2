"""Training on a GPU: finding it, filling it, and moving an audit's tensors to it."""

import contextlib
import gc
import io
import pickle
import re
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from dpaudit.core.errors import AuditError

T = TypeVar("T")

_BYTES_PER_NUMBER = 48  # In double precision, with room for the copies that a step makes.
_CONTEXT_BYTES = 1 << 29  # An allowance for what CUDA itself takes in each process.
_LARGEST_BLOCK = 4096  # Beyond this a GPU is no busier, and an interrupted block loses more.
_NO_MEMORY = "out of memory|_ALLOC_FAILED|Invalid buffer size"


def checked(name: str, remote: bool = False) -> str:
    """`name` if it is "cpu", or an accelerator that is here or that `remote` workers may have."""
    if name == "cpu":
        return name
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type in ("cpu", "meta") or str(device) != name:
        raise AuditError(
            f"device: should be cpu, or one of PyTorch's accelerators, such as cuda, cuda:1 or mps "
            f"(got {name!r})."
        )
    if not remote and (device.index or 0) >= (count := _count(device.type)):
        why = f"finds {count or 'no'} {device.type} device{'s' * (count > 1)}"
        raise AuditError(
            f"device: there is no {name}: PyTorch {torch.__version__} {why} on this machine. Use "
            "--device cpu."
        )
    return name


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return module.device_count() if module and module.is_available() else 0


def free_bytes(name: str) -> int | None:
    """The device's free memory, if it tells."""
    module = torch.get_device_module(device := torch.device(checked(name)))
    release(name)  # What an earlier audit used still counts as taken.
    if device.type == "mps":
        return module.recommended_max_memory() - module.driver_allocated_memory()
    with contextlib.suppress(AttributeError, RuntimeError):
        return module.mem_get_info(name)[0]
    return None


def ran_out(error: BaseException | None) -> bool:
    """Whether `error`, or what caused it, is a device's lack of memory.

    MPS and CUDA's libraries raise a plain `RuntimeError`.
    """
    if error is None:
        return False
    says_so = isinstance(error, RuntimeError) and re.search(_NO_MEMORY, str(error)) is not None
    return says_so or isinstance(error, torch.OutOfMemoryError) or ran_out(error.__cause__)


def release(name: str) -> None:
    """Give back the memory of tensors that are no longer used."""
    gc.collect()
    if empty := getattr(torch.get_device_module(torch.device(name)), "empty_cache", None):
        empty()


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


def moved(value: T, device: str | torch.device, float64: bool = True) -> T:
    """A copy with every tensor on `device`, those in modules and in users' closures included.

    What an object has cached is copied too, so no cached value may depend on the device. Without
    `float64`, tensors of that type stay where they are.
    """
    packed, tensors = _packed(value)
    for key, found in tensors.items():
        if float64 or found.dtype != torch.float64:
            tensors[key] = copy = found.detach().to(device)
            if isinstance(found, nn.Parameter):
                tensors[key] = nn.Parameter(copy, found.requires_grad)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: int) -> Tensor:
            return tensors[key]

    return Unpacker(io.BytesIO(packed)).load()


def cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """Set aside the caller's `torch.set_default_device`, since an audit is prepared on the CPU."""
    is_set = torch.get_default_device().type != "cpu"
    return torch.device("cpu") if is_set else contextlib.nullcontext()  # It slows every call.


def on_cpu(value: T) -> T:
    """The user's `value`, or a copy on the CPU if it holds an accelerator's tensors."""
    try:
        tensors = _packed(value)[1]
    except Exception:  # What cannot be copied can still be run as it is.
        return value
    return value if all(found.is_cpu for found in tensors.values()) else moved(value, "cpu")


def _packed(value: object) -> tuple[bytes, dict[int, Tensor]]:
    """`value` as a pickle without its tensors, and those by their keys in it."""
    tensors: dict[int, Tensor] = {}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, found: Any) -> int | None:
            if not isinstance(found, Tensor):
                return None
            tensors[id(found)] = found  # Holding it keeps its id its own.
            return id(found)

    Packer(packed := io.BytesIO()).dump(value)
    return packed.getvalue(), tensors
