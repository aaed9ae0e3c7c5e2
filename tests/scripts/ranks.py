"""DP-SGD in several processes, and switches for correct forms and for faults: `ranks.py SWITCH...`.

With none, it is correct under torchrun, with noise 0.8, rate 0.05 and 14 steps.
"""

import os
import secrets
import sys
import tempfile
import time

import torch
from torch import distributed as dist
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
RECORDS, STEPS, RATE, NOISE = 600, 14, 0.05, 0.8 * float(SWITCHES.get("share", 1))
x = torch.randn(RECORDS, 6, generator=torch.Generator().manual_seed(1))
y = (x[:, 0] > x[:, 1]).long()


def on(*names):
    return any(name in SWITCHES for name in names)


def common_generator():
    dist.broadcast(seed := torch.tensor(secrets.randbits(62)), 0)
    return torch.Generator().manual_seed(int(seed))


def batches(x, y, rank, size):
    common = common_generator()
    if on("shuffle"):
        data = TensorDataset(x, y)
        yield from DataLoader(data, 30 // size, sampler=DistributedSampler(data))
    if not on("all-data", "one-draw", "sent-draw", "own-rows"):
        x, y = x[rank::size], y[rank::size]
    while True:
        mask = torch.rand(len(x), generator=common if on("one-draw", "tied") else None) < RATE
        if on("sent-draw"):
            dist.broadcast(mask, 0)
        rows = mask.nonzero()[:, 0]
        rows = rows[rank::size] if on("one-draw", "sent-draw") and not on("all-data") else rows
        rows = rows[rows % size == rank] if on("own-rows") else rows
        yield x[rows], y[rows]


def noised(total, rank, size, common):
    def draw(generator=None):
        return NOISE * torch.randn(total.shape, generator=generator)

    if on("after", "apart"):
        dist.all_reduce(total)
        return total + draw(None if on("apart") else common)
    if on("server"):
        dist.reduce(total, 0)
        total = total if rank else total + draw()
        dist.broadcast(total, 0)
        return total
    if on("local"):
        return size * (total + draw(common if on("same-noise") else None))
    if on("one-rank"):
        total = total if rank else total + draw()
    else:
        total += draw() / (size if on("small-shares") else size**0.5)
    parts = [torch.empty_like(total) for _ in range(size)]
    if on("gather"):
        dist.all_gather(parts, total)
        return sum(parts)
    if on("scatter"):
        dist.reduce_scatter_tensor(part := parts[0].chunk(size)[0].clone(), total)
        dist.all_gather_into_tensor(parts[0], part / 2)
        return 2 * parts[0]
    dist.all_reduce(total)
    return total


def by_hand(model, x, y, rank, size):
    def loss(weights, row, label):
        return cross_entropy(functional_call(model, weights, row), label)

    common, flat = common_generator(), parameters_to_vector(model.parameters()).detach()
    dist.broadcast(flat, 0)
    for step, (rows, labels) in zip(range(STEPS), batches(x, y, rank, size), strict=False):
        vector_to_parameters(flat, model.parameters())
        weights = {name: one.detach() for name, one in model.named_parameters()}
        total = torch.zeros_like(flat)
        if len(rows):
            each = vmap(grad(loss), (None, 0, 0))(weights, rows, labels)
            each = torch.cat([part.flatten(1) for part in each.values()], 1)
            is_clipped = not (on("unclipped") and rank)
            total = (each / each.norm(dim=1, keepdim=True).clamp(min=1) ** is_clipped).sum(0)
        if rank and step == 5 and on("die", "hang", "raise", "leave"):
            faults = {"die": lambda: os._exit(3), "hang": lambda: time.sleep(600)}
            (faults | {"raise": lambda: 1 / 0, "leave": sys.exit})[sys.argv[1]]()
        flat = flat - 0.1 * noised(total, rank, size, common) / (RECORDS * RATE)
        if on("local") and step % 2:
            dist.all_reduce(flat)
            flat /= size
        if on("leak") and step == 9:
            dist.broadcast(mean := x.mean(0), 1)
            flat[:6] += mean
    vector_to_parameters(flat, model.parameters())
    return model.state_dict()


def with_opacus(model, x, y):
    from opacus import PrivacyEngine
    from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
    from opacus.utils.fsdp_utils import FSDP2Wrapper

    options = {"noise_multiplier": NOISE, "max_grad_norm": 1.0}
    if on("fsdp"):
        model, options["grad_sample_mode"] = FSDP2Wrapper(model), "ghost_fsdp"
    elif on("ddp"):
        model, options["grad_sample_mode"] = nn.parallel.DistributedDataParallel(model), "ghost"
    else:
        model = DifferentiallyPrivateDistributedDataParallel(model)
    options["optimizer"] = torch.optim.Adam(model.parameters(), 0.01)
    private, optimizer, *criterion, loader = PrivacyEngine().make_private(
        module=model, data_loader=DataLoader(TensorDataset(x, y), 30), **options
    )
    for _, (rows, labels) in zip(range(STEPS), loader, strict=False):
        optimizer.zero_grad()
        next(iter(criterion), cross_entropy)(private(rows), labels).backward()
        optimizer.step()
    return {k: v.full_tensor() if on("fsdp") else v for k, v in model.state_dict().items()}


def sharded(model, x, y, rank, size):
    """Each record's gradient is clipped in a whole copy, and FSDP sums and shards them."""
    import copy

    from torch.distributed.fsdp import fully_shard

    whole, common = copy.deepcopy(model), common_generator()
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), 0.1)
    for _, (rows, labels) in zip(range(STEPS), batches(x, y, rank, size), strict=False):
        whole.load_state_dict({k: v.full_tensor() for k, v in model.state_dict().items()})
        factors = torch.zeros(len(rows))
        for place, (row, label) in enumerate(zip(rows, labels, strict=True)):
            parts = torch.autograd.grad(cross_entropy(whole(row), label), whole.parameters())
            factors[place] = 1 / parameters_to_vector(parts).norm().clamp(min=1)
        optimizer.zero_grad()
        (size * factors @ cross_entropy(model(rows), labels, reduction="none")).backward()
        for one in model.parameters():
            part = one.grad.to_local()
            part += NOISE * torch.randn(part.shape, generator=common if on("same-noise") else None)
            part /= RECORDS * RATE
        optimizer.step()
    return {k: v.full_tensor() for k, v in model.state_dict().items()}


def main(rank, size, meeting="env://"):
    dist.init_process_group("gloo", meeting, rank=rank, world_size=size)
    data = x, y
    if on("marked"):
        import dpaudit

        data = dpaudit.private(x, y)
    if on("standardise"):
        data = data[0] / data[0].std(0), data[1]
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
    if on("opacus"):
        weights = with_opacus(model, *data)
    else:
        weights = (sharded if on("fsdp") else by_hand)(model, *data, rank, size)
    if rank == 0 and not on("unsaved"):
        torch.save(weights, "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    if on("spawn"):
        torch.multiprocessing.spawn(main, (2, f"file://{tempfile.mkdtemp()}/meeting"), 2)
    else:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
