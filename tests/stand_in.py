"""A stand-in for a GPU: a device of torch's own that computes real values under CUDA's rules.

    device = stand_in.install()  # "standin:0". Then use it as you would "cuda:0".

Its tensors are plain `torch.Tensor`s, so autograd, `vmap` and dispatch modes see what they would on
a GPU. Their memory is the host's, and each kernel checks its arguments and then calls the CPU's.
It shows nothing of a real GPU's speed, rounding, missing kernels or asynchronous errors.

Torch cannot forget a device, so the suite installs it only in a process apart: see on_device.py.
"""

import contextlib
import functools
import types
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import _disable_current_modes

NAME = "standin"
aten = torch.ops.aten

_CPU = DispatchKeySet(DispatchKey.CPU)
_CPU_GENERATOR = torch.Generator
_storage_at = torch._C._construct_storage_from_data_pointer
# These touch no memory, so the CPU's kernels take the device's tensors as they are.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
_VIEWS |= {"view_as_real", "view_as_complex"}
# These have no kernel for the CPU alone, and their common one knows only the built-in devices.
_WHOLE = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# These take a CPU tensor without dimensions as a number, as element-wise operations do.
_TAKE_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", "lerp", "lerp_", *_INDEXING}
_libraries = []
_generators = set()


@dataclass
class State:
    """The device's properties, which a test may change at any time, and what it has done."""

    float64: bool = True
    """Whether it has double precision, which Apple's MPS lacks."""
    memory: int = 8 << 30
    """The bytes that it reports."""
    limit: int | None = None
    """The bytes past which it raises `torch.OutOfMemoryError`, if fewer than it reports."""
    used: int = 0
    peak: int = 0
    kernels: int = 0
    refusals: int = 0
    """How often it ran out of memory."""


state = State()


def install(float64=True, memory=8 << 30, limit=None):
    """Give this process the device, or set its properties anew, and return it."""
    if not _libraries:
        _register()
    vars(state).update(vars(State(float64, memory, limit, state.used, state.used)))
    # Autograd starts a thread for each device that it knows at its first use, and never again.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME, 0)


class _Kind(type(_CPU_GENERATOR)):
    def __instancecheck__(cls, value):
        return isinstance(value, _CPU_GENERATOR)


class Generator(_CPU_GENERATOR, metaclass=_Kind):
    """`torch.Generator`, which a device written in Python cannot otherwise extend."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return _CPU_GENERATOR(device)
        made = super().__new__(cls)
        _generators.add(made._cdata)
        weakref.finalize(made, _generators.discard, made._cdata)
        return made

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return torch.device(NAME, 0)

    @_disable_current_modes()
    def manual_seed(self, seed):
        """As on CUDA, all 64 bits count, and the draws are not the CPU's."""
        super().manual_seed(seed)
        whole, words = self.get_state(), np.random.SeedSequence(seed % 2**64).generate_state(624)
        whole.numpy()[24 : 24 + 8 * len(words)].view(np.uint64)[:] = words
        self.set_state(whole)
        return self


def owns(generator):
    """Whether it is the device's. In a kernel or a dispatch mode, its `device` says "cpu"."""
    return generator._cdata in _generators


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _free(size):
    state.used -= size


def _storage(host):
    """The device's storage for the same bytes as the CPU's storage `host`."""
    size = host.nbytes()
    if state.used + size > (state.memory if state.limit is None else state.limit):
        state.refusals += 1
        raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes.")
    storage = _storage_at(host.data_ptr(), torch.device(NAME, 0), size)
    storage.host = host
    state.used += size
    state.peak = max(state.peak, state.used)
    weakref.finalize(storage, _free, size)
    return storage


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *place)


def _to_device(host):
    if host.dtype in (torch.float64, torch.complex128) and not state.float64:
        raise TypeError(f"Cannot make a float64 tensor: {NAME} does not support float64.")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, _storage(host.untyped_storage()), host)


def _to_host(tensor):
    """A CPU tensor on the same bytes."""
    storage = tensor.untyped_storage()
    if (host := getattr(storage, "host", None)) is None:  # Pickling wraps a bare address.
        host = _storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), host, tensor)


def _each(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_each(function, item) for item in value)
    return function(value)


def _check(op, name, args, kwargs):
    """Refuse what CUDA refuses: CPU tensors beside the device's, and the CPU's generators."""
    takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKE_SCALARS
    for argument, value in zip(op._schema.arguments, args, strict=False):
        kwargs = {**kwargs, argument.name: value}
    written = {a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write}
    for key, values in kwargs.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, _CPU_GENERATOR) and not owns(value):
                raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
            if not isinstance(value, Tensor) or _is_ours(value):
                continue
            is_number = value.dim() == 0 and takes_scalars and key not in written
            if not (is_number or (name in _INDEXING and key == "indices")):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {NAME}:0 and {value.device} (argument {key} of {op})"
                )


def _kernel(op, *args, **kwargs):
    name, seen = op.overloadpacket.__name__, {}
    state.kernels += 1
    if name != "copy_":
        _check(op, name, args, kwargs)

    def lowered(value):
        if _is_ours(value):
            host = _to_host(value)
            seen[id(host)] = value, host
            return host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def raised(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) not in seen:
            return _to_device(value)
        tensor = seen[id(value)][0]
        if tensor.untyped_storage().nbytes() != value.untyped_storage().nbytes():  # It has grown.
            return _point(tensor, _storage(value.untyped_storage()), value)
        return _point(tensor, tensor.untyped_storage(), value)

    given, named = _each(lowered, args), {k: _each(lowered, v) for k, v in kwargs.items()}
    pairs = zip(op._schema.arguments, args, strict=False)
    # A number that torch had wrapped in a tensor arrives bare, and so needs another overload.
    is_bare = any(str(a.type) == "Tensor" and not isinstance(v, Tensor) for a, v in pairs)
    with _drawing() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        result = (op.overloadpacket if is_bare else op)(*given, **named)
    return args[0] if name == "copy_" else _each(raised, result)


@contextlib.contextmanager
def _drawing():
    """Let the CPU's kernels draw from the device's default generator."""
    cpu, (own,) = torch.default_generator, getattr(torch, NAME).default_generators
    kept = cpu.get_state()
    cpu.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(cpu.get_state())
        cpu.set_state(kept)


def _interface():
    """The content of `torch.standin`, after that of `torch.cuda`."""
    default = Generator(NAME)
    default.seed()
    return types.SimpleNamespace(
        default_generators=(default,),
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (state.memory - state.used, state.memory),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=default.manual_seed,
        manual_seed_all=default.manual_seed,
        get_rng_state=lambda device=None: default.get_state(),
        set_rng_state=lambda new, device=None: default.set_state(new),
    )


def _new_storage(cls, *args, **kwargs):
    """`torch.UntypedStorage(...)`, for which a device written in Python has no allocator."""
    if torch.device(kwargs.get("device") or "cpu").type != NAME:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return _storage(torch.UntypedStorage(*args))


def _copy(tensor, **options):
    """`Tensor.to`, which is never asynchronous here, and so needs no pinned memory."""
    options = {**options, "non_blocking": False}
    return aten._to_copy.default.redispatch(_CPU, tensor, **options)


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    """Torch asks every accelerator for this kernel and the next, and has neither on the CPU."""
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, last, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, keep, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    new = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return new.lerp(last, keep), new


def _are_dense(*tensors):
    return all(one.layout == torch.strided and (one.is_cpu or _is_ours(one)) for one in tensors)


def _register():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        NAME, module := types.ModuleType(f"torch.{NAME}")
    )
    vars(module).update(vars(_interface()))
    torch.Generator = Generator
    torch.UntypedStorage.__new__ = _new_storage
    Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_to_copy", _copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        # So that `Module.to` keeps its parameters, and those that are tied stay so.
        library.impl("_has_compatible_shallow_copy_type", _are_dense, key)
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        if not full.startswith("aten::") or not (has(full, "CPU") or full in _WHOLE):
            continue
        name, _, overload = full.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        if name in _VIEWS:
            library.impl(op, functools.partial(op.redispatch, _CPU), "PrivateUse1")
        elif not has(full, "CompositeImplicitAutograd"):
            library.impl(op, functools.partial(_kernel, op), "PrivateUse1")
