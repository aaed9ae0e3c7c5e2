"""Keeping single precision whole, and finding double precision.

TF32 and autocast round a product's operands to 11 bits or fewer. A clipped gradient could then pass
its norm, and correct training would look leaky.
"""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch import Tensor

from dpaudit.core.errors import AuditError

_OPERATIONS = "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"


@contextlib.contextmanager
def full(device: torch.device | None = None) -> Iterator[None]:
    """Turn off TF32 and autocast, and then restore the caller's settings."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        # From version 2.9 torch has a setting for each operation, beside the two older ones.
        newer = _OPERATIONS if hasattr(torch.backends, "fp32_precision") else ()
        operations = [operator.attrgetter(name)(torch.backends) for name in newer]
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        with contextlib.suppress(RuntimeError):  # The older ones cannot be read once both are used.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for operation in operations:
            operation.fp32_precision = "ieee"
        for kind in {"cpu", device.type if device else "cpu"}:
            if torch.amp.is_autocast_available(kind):
                undo.enter_context(torch.autocast(kind, enabled=False))
        yield


def require_full(device: str) -> None:
    """Raise if products on `device` lose bits even so, as a driver's own setting can make them."""
    fine = torch.full((256, 256), 1 + 2.0**-20, device=device)
    with full(fine.device):
        if not (fine @ torch.eye(256, device=device)).equal(fine):
            raise AuditError(
                f"device: {device} multiplies in less than single precision, so clipping would be "
                "inexact. Unset NVIDIA_TF32_OVERRIDE, or use --device cpu."
            )


def has_double(device: str | torch.device) -> bool:
    """Whether `device` computes in float64. Apple's MPS and some of Intel's GPUs do not."""
    try:
        return float(torch.ones((), dtype=torch.float64, device=device) + 2.0**-40) > 1
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False


def double(tensor: Tensor) -> Tensor:
    """`tensor` in float64: on its own device if that has the type, and otherwise on the CPU."""
    return (tensor if tensor.is_cpu or has_double(tensor.device) else tensor.cpu()).double()
