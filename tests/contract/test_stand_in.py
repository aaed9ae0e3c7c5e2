"""The stand-in device keeps CUDA's rules. Other tests on it show only as much as these do."""

import copy
import io
import pickle

import numpy as np
import pytest
import stand_in
import torch
from networks import ResNet
from on_device import on_device
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

REFUSED = {
    "a sum": (lambda x: x + torch.ones(3), "same device"),
    "a product": (lambda x: x @ torch.ones(3, 3), "same device"),
    "a product from the left": (lambda x: torch.ones(3, 3) @ x, "same device"),
    "a joining": (lambda x: torch.cat([x, torch.ones(3, 3)]), "same device"),
    "a sum into the CPU": (lambda x: torch.ones(()).add_(x.sum()), "same device"),
    "its index on the CPU": (lambda x: torch.ones(3)[x[0].long()], "same device"),
    "index_select": (lambda x: x.index_select(0, torch.tensor([1])), "same device"),
    "a layer on the CPU": (lambda x: nn.Linear(3, 1)(x), "same device"),
    "a convolution on the CPU": (lambda x: nn.Conv1d(3, 1, 1)(x), "same device"),
    "vmap": (lambda x: torch.vmap(lambda row: row * torch.ones(3))(x), "same device"),
    "numpy": (lambda x: x.numpy(), "to numpy"),
    "asarray": (lambda x: np.asarray(x), "to numpy"),
    "the CPU's generator": (lambda x: x.normal_(generator=torch.Generator()), "for generator"),
}


@pytest.mark.parametrize("name", REFUSED)
@on_device
def test_it_refuses_what_cuda_refuses(name):
    action, words = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        action(torch.ones(3, 3, device=stand_in.install()))


@on_device
def test_it_allows_what_cuda_allows():
    here = torch.arange(6.0).view(2, 3)
    there = torch.empty(2, 3, device=stand_in.install()).copy_(here)
    assert not there.is_cpu and type(there) is torch.Tensor
    assert (torch.tensor(2.0) * there % 4).cpu().equal(2 * here % 4)
    assert there[torch.tensor([1]), np.array([2])].item() == 5
    there.T[0] = 7  # Views share their memory, and a copy does not.
    assert there.tolist() == [[7, 1, 2], [7, 4, 5]] and here[0, 0] == 0
    torch.save(there, saved := io.BytesIO())
    copies = pickle.loads(pickle.dumps(there)), torch.load(io.BytesIO(saved.getvalue()))
    assert all(one.equal(there) for one in (*copies, copy.deepcopy(there)))


@on_device
def test_a_module_keeps_its_parameters_as_it_moves():
    weight = (layer := nn.Linear(2, 2)).weight
    assert layer.to(stand_in.install()).weight is weight and not weight.is_cpu
    assert layer.cpu().weight is weight and weight.is_cpu


@on_device
def test_like_mps_it_can_lack_float64():
    device = stand_in.install(float64=False)
    there, here = torch.ones(2, device=device), torch.ones(2, dtype=torch.float64)
    for action in (there.double, lambda: here.to(device), lambda: there.sum(dtype=here.dtype)):
        with pytest.raises(TypeError, match="float64"):
            action()
    assert there.cpu().double().equal(here) and here.to(there).equal(there)


@on_device
def test_its_memory_runs_out_and_comes_back():
    device = stand_in.install()
    stand_in.state.limit = stand_in.state.used + 6000
    view = torch.ones(1000, device=device)[:1]
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1000, device=device)
    del view
    assert torch.ones(1000, device=device).sum() == 1000


@on_device
def test_it_has_generators_of_its_own_and_dispatch_modes_see_its_draws():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((str(op), stand_in.owns(kwargs["generator"])))
            return op(*args, **kwargs)

    def draw(seed):
        return torch.randn(4, device=device, generator=torch.Generator(device).manual_seed(seed))

    device, seen = stand_in.install(), []
    with Watcher():
        first = draw(1)
    assert seen == [("aten.randn.generator", True)]
    assert first.equal(draw(1)) and not first.equal(draw(1 + 2**32))
    torch.manual_seed(0)
    state, first = torch.get_rng_state(), torch.randn(4, device=device)
    assert torch.get_rng_state().equal(state) and not first.equal(torch.randn(4, device=device))
    torch.manual_seed(0)
    assert first.equal(torch.randn(4, device=device))


@pytest.mark.parametrize("name", ["resnet", "LSTM", "GRU"])
@on_device
def test_its_gradients_are_the_cpus(name):
    def gradients(module, inputs):
        def loss(parameters, x):
            return torch.func.functional_call(module, parameters, x[None])[0].square().sum()

        named = dict(module.named_parameters())
        found = torch.autograd.grad(loss(named, inputs[0]), list(named.values()))
        if name == "resnet":
            found += (*torch.vmap(torch.func.grad(loss), (None, 0))(named, inputs).values(),)
        return [one.cpu() for one in found]

    device = stand_in.install()
    torch.manual_seed(0)
    module = ResNet() if name == "resnet" else getattr(nn, name)(8, 3, batch_first=True)
    inputs = torch.rand(2, 1, 8, 8) if name == "resnet" else torch.rand(2, 5, 8)
    expected = gradients(module, inputs)
    torch.testing.assert_close(gradients(module.to(device), inputs.to(device)), expected)
