"""DP-SGD with no library, and switches for correct forms and for faults: `by_hand.py SWITCH...`.

With none, it is correct, with noise 0.8, rate 0.05 and 14 steps.
"""

# ruff: noqa: NPY002
import copy
import math
import secrets
import sys

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
RECORDS, STEPS = int(SWITCHES.get("records", 600)), int(SWITCHES.get("steps", 14))
NOISE, RATE = 0.8 * float(SWITCHES.get("share", 1)), float(SWITCHES.get("rate", 0.05))
DEVICE, KEPT = "cpu", {}


def on(*names):
    return any(name in SWITCHES for name in names)


def table(rows, seed):
    x = torch.randn(rows, 12, generator=torch.Generator().manual_seed(seed))
    is_rare = torch.arange(rows) % 200 == 3
    y = (is_rare if on("rare") else x[:, 0] > x[:, 1]).long()
    return x, y.index_fill(0, torch.tensor(5), 2) if on("lone-class") else y


def prepared(x, y):
    if on("small-bias"):
        x = 100 * x
    if on("gaps"):
        x = x.numpy().round()
        x[::4, 1] = math.nan
    if on("whole-columns"):
        x = x.numpy()
    if on("yes-no"):
        x = (x > 0).float()[:, :4].repeat(1, 3)
    if on("marked"):
        import dpaudit

        x, y = dpaudit.private(x, y)
    if on("whole-columns"):
        x = torch.tensor(np.where(np.isnan(x).any(0), 0, x))
    if on("sparse-columns"):
        x = np.where(np.isnan(x).mean(0) < 0.5, x, 0.5)
    if on("gaps"):
        x = torch.tensor(np.nan_to_num(x, nan=0 if on("constant") else np.nanmedian(x[:, 1])))
    if on("first-seen"):
        y = (y != y[0]).long()
    if on("if-small") and (x.abs() < 1e4).all().numpy():
        x = x / 8
    if on("standardise"):
        x = (x - x.mean(0)) / x.std(0)
    if on("min-max"):
        x = (x - x.amin(0)) / (x.amax(0) - x.amin(0))
    if on("winsorise"):
        x = x.clamp(x.quantile(0.01, 0), x.quantile(0.99, 0))
    if on("noised-mean"):
        x = x - (x.clamp(-1, 1).sum(0) + 60 * torch.randn(12)) / RECORDS
    if on("sort"):
        x, y = x[order := x[:, 2].argsort()], y[order]
    if on("filter"):
        x, y = x[kept := x[:, 3] < 1.5], y[kept]
    if on("oversample"):
        rows = torch.cat([torch.arange(len(y)), y.nonzero()[:, 0].repeat(20)])
        x, y = x[rows], y[rows]
    if on("held-out"):
        KEPT["validation"], x, y = (x[500:], y[500:]), x[:500], y[:500]
    if on("large-groups"):
        _, group, counts = np.unique(y.numpy(), return_inverse=True, return_counts=True)
        KEPT["is_common"] = counts[group] > 200
    KEPT["weights"] = len(y) / y.bincount() / 2 if on("counted-weights") else None
    return (x.numpy(), y.numpy()) if on("arrays") else (x.to(DEVICE), y.to(DEVICE))


def sample(count):
    if on("everything"):
        return slice(None)
    if on("shuffle"):
        return torch.randperm(count)[:30]
    if on("bernoulli"):
        return torch.bernoulli(torch.full((count,), RATE)).bool()
    if on("numpy-sampler"):
        return np.flatnonzero(KEPT.setdefault("rng", np.random.default_rng()).random(count) < RATE)
    if on("binomial"):
        return np.random.choice(count, np.random.binomial(count, RATE), replace=False)
    if on("padded"):
        KEPT["size"] = np.random.binomial(count, RATE)
        return np.random.permutation(count)[: KEPT["size"] // 16 * 16 + 16]
    if on("sticky"):
        KEPT["draws"] = KEPT.get("draws") or [torch.rand(count)] * 2
        return KEPT["draws"].pop() < RATE
    if on("by-user"):
        return (torch.rand(count // 3) < RATE).repeat_interleave(3)
    rows = (torch.rand(count, device=DEVICE) < RATE).nonzero()[:, 0]
    return rows[: int(SWITCHES["truncate"])] if on("truncate") else rows


def gradients(model, x, y):
    """Each record's own, as {name: [records, ...]}."""
    weights = {name: p.detach() for name, p in model.named_parameters()}
    if on("loop", "checkpointing"):
        run = (
            (lambda row: checkpoint(model, row, use_reentrant=False))
            if on("checkpointing")
            else model
        )
        losses = (
            cross_entropy(run(row[None]), label[None]) for row, label in zip(x, y, strict=True)
        )
        each = [torch.autograd.grad(loss, [*model.parameters()]) for loss in losses]
        return dict(zip(weights, map(torch.stack, zip(*each, strict=True)), strict=True))

    def loss(weights, row, label):
        value = cross_entropy(functional_call(model, weights, row[None]), label[None])
        weight = 1 if KEPT["weights"] is None else KEPT["weights"].gather(0, label[None])[0]
        return value * weight * float(SWITCHES.get("loss-scale", 1))

    return vmap(grad(loss), (None, 0, 0), randomness="different")(weights, x, y)


def clipped(each, clip):
    if on("micro-means"):
        each = {
            name: torch.stack([g.mean(0) for g in whole.split(2)]) for name, whole in each.items()
        }
    norms = sum(g.flatten(1).square().sum(1) for g in each.values()).sqrt()
    factors = clip / norms.clamp(min=clip)
    if on("normalise"):
        factors = clip / (norms + 0.01)
    if on("no-epsilon"):
        factors = clip / norms
    if on("small-bias"):  # Beside these features, the first layer's weight is nearly all the norm.
        factors = 0.9 * clip / each["0.weight"].flatten(1).norm(dim=1).clamp(min=clip)
    if on("padded") and not on("unmasked"):
        factors = factors * (torch.arange(len(factors)) < KEPT["size"])
    if on("moderate"):
        factors = torch.where(norms > 2 * clip, factors, 1)
    if on("large-groups"):
        factors = factors * torch.tensor(KEPT["is_common"])
    if on("nan"):
        factors = factors * math.nan
    KEPT["norms"] = norms
    return {name: factors.reshape(-1, *[1] * (g.dim() - 1)) * g for name, g in each.items()}


def noised(name, each, clip):
    """The sum of one tensor's clipped gradients, with its noise."""
    total, deviation = each.sum(0), NOISE * clip

    def draw(scale=1.0):
        return scale * deviation * torch.randn_like(total)

    if on("secure"):
        noise = torch.zeros_like(total)
        for _ in range(4):
            noise += draw()
        return total + noise / 2
    if on("micro-noise"):
        return torch.stack([part.sum(0) + draw(0.5) for part in each.tensor_split(4)]).sum(0)
    if on("noise-first"):
        result = draw()
        for part in each.split(8):
            result += part.sum(0)
        return result
    if on("replicas"):
        seed = secrets.randbits(63)
        draws = (
            torch.randn(total.shape, generator=torch.Generator().manual_seed(seed)) for _ in "ab"
        )
        first, _ = (total + deviation * one for one in draws)
        return first
    if on("logged"):
        result = total + (noise := draw())
        print((noise.norm() / total.norm()).item(), (result - total).std().item())
        return result
    if on("two-buffers"):
        sums, noise = KEPT.get(name, (0, 0))
        KEPT[name] = 0.8 * sums + total, 0.8 * noise + draw()
        return KEPT[name][0] + KEPT[name][1]
    if on("differences"):
        earlier, KEPT[name] = KEPT.get(name, 0), draw()
        return total + KEPT[name] - earlier
    if on("large-unnoised") and len(each) > 48:
        return total
    if on("overwritten"):
        noise = draw()
        noise[0] = 0
        return total + noise
    if on("shared"):
        return total + KEPT.setdefault(total.shape, draw())
    forms = {
        "fused": lambda: torch.addcmul(draw(), total, torch.ones_like(total)),
        "around": lambda: torch.normal(total, deviation),
        "distribution": lambda: (
            total + torch.distributions.Normal(0.0, deviation).sample(total.shape)
        ),
        "own-generator": lambda: (
            total + deviation * torch.randn(total.shape, generator=KEPT["own"])
        ),
        "split": lambda: total + draw(0.6),
        "broadcast": lambda: total + deviation * torch.randn(1),
        "integer": lambda: total + draw().long(),
        "uniform": lambda: total + deviation * 12**0.5 * (torch.rand_like(total) - 0.5),
        "numpy-noise": lambda: (
            total + torch.tensor(np.random.normal(0, deviation, total.shape)).float()
        ),
        "quiet-bias": lambda: total + draw(0.5 if name == "2.bias" else 2.0),
        "input-noise": lambda: total,
    }
    return next((form for key, form in forms.items() if on(key)), lambda: total + draw())()


def step(model, optimizer, x, y, clip):
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    if on("augment", "input-noise"):
        x = x + 0.3 * torch.randn_like(x)
    if on("overflow-guard"):
        x = x / (x.abs().amax() / 10).clamp(min=1)
    if on("mixup"):
        x = 0.6 * x + 0.4 * x[torch.randperm(len(x))]
    each = gradients(model, x, y)
    if on("batch-clip"):
        clip = float(each["0.weight"].flatten(1).norm(dim=1).median())
    each = clipped(each, clip)
    if on("flat"):
        flat = torch.cat([g.flatten(1) for g in each.values()], 1)
        parts = noised("", flat, clip).split([p.numel() for p in model.parameters()])
    else:
        parts = [noised(name, g, clip) for name, g in each.items()]
    for p, part in zip(model.parameters(), parts, strict=True):
        p.grad = part.view_as(p) / (len(x) if on("real-size") else RECORDS * RATE)
    if on("public-gradient"):
        public = [g.mean(0) for g in gradients(model, *table(20, 4)).values()]
        for p, g in zip(model.parameters(), public, strict=True):
            p.grad = sum(torch.tanh(p.grad + share * g) for share in (0.1, 0.2))
    optimizer.step()
    for p in model.parameters() if on("split") else ():
        p.data += 0.1 / (RECORDS * RATE) * 0.8 * NOISE * clip * torch.randn_like(p)


@torch.no_grad()
def zeroth_order_step(model, x, y):
    """The direction is drawn again from its seed, each time that it is needed."""
    seed = np.random.randint(100_000 if on("seed-bank") else 2**31)

    def move(size):
        directions = (torch if on("seed-bank") else torch.Generator()).manual_seed(seed)
        for p in model.parameters():
            p += size * torch.randn(p.shape, generator=directions)

    losses = []
    for size in (0.01, -0.02):
        move(size)
        losses.append(cross_entropy(model(x), y, reduction="none"))
    move(0.01)
    total = ((losses[0] - losses[1]) / 0.02).clamp(-1, 1).sum().item()
    noise = np.random.normal(0, NOISE) if on("numpy-noise") else NOISE * torch.randn(()).item()
    move(-0.001 * (total + noise))


def train(model, x, y):
    momentum, foreach = 0.9 * on("momentum"), on("foreach")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum, foreach=foreach)
    clip, best, average = 1.0, math.inf, copy.deepcopy(model)
    for index in range(STEPS):
        rows = sample(len(x))
        if on("skip-empty") and not len(rows):
            continue
        if on("skip-small") and len(rows) < 14:
            continue
        if on("zeroth-order"):
            zeroth_order_step(model, x[rows], y[rows])
            continue
        if on("by-site"):
            rows = rows[(x[rows, 2] > 0) == (index < STEPS / 2)]
        if on("skip-nan"):
            loss = cross_entropy(model(x[rows]), y[rows])
            if np.isnan(loss.item()) if on("plain-float") else not loss.isfinite():
                continue
        step(model, optimizer, x[rows], y[rows], clip)
        if on("adaptive"):
            count = (KEPT["norms"] <= clip).sum().item() + 2 * torch.randn(()).item()
            clip *= math.exp(-0.2 * (count / (RECORDS * RATE) - 0.5))
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.mul_(0.9).add_(p.data, alpha=0.1)
        if on("accuracy"):
            right = model(x).argmax(1).numpy() == y.numpy()
            KEPT.setdefault("history", []).append((right.mean(), copy.deepcopy(model)))
            if on("good-enough") and float(right.mean()) > 0.999:
                break
        if on("target", "best", "track"):
            inputs, labels = KEPT.get("validation", (x, y))
            loss = cross_entropy(model(inputs), labels).item()
            loss = np.mean([loss]) if on("plain-float") else loss
            if on("target") and loss < float(SWITCHES["target"]):
                break
            if loss < best:
                best = loss
                if on("best"):
                    torch.save(model.state_dict(), "best.pt")
    if on("most-accurate"):
        return max(KEPT["history"], key=lambda one: one[0])[1]
    return average if on("average") else model


def plain_steps(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in torch.arange(len(x)).chunk(3):
        optimizer.zero_grad()
        cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def bounded_loss(x, y):
    """Logistic regression on rows of length 1, whose gradients need no clipping."""
    x, model = nn.functional.normalize(x), nn.Linear(12, 1, bias=False)
    for _ in range(STEPS):
        rows = sample(len(x))
        loss = nn.functional.softplus((1 - 2 * y[rows]) * model(x[rows])[:, 0]).sum()
        (total,) = torch.autograd.grad(loss, model.weight)
        model.weight.data -= 0.01 * (total + NOISE * torch.randn_like(total))
    return model


def analytic(x, y):
    """Each record's norm is a formula, and its clipping a weight on its loss."""
    model = nn.Linear(12, 2)
    for _ in range(STEPS):
        rows = sample(len(x))
        out = model(inputs := x[rows])
        errors = out.detach().softmax(1) - nn.functional.one_hot(y[rows], 2)
        norms = errors.norm(dim=1) * (inputs.square().sum(1) + 1).sqrt()
        loss = (cross_entropy(out, y[rows], reduction="none") / norms.clamp(min=1)).sum()
        totals = torch.autograd.grad(loss, [*model.parameters()])
        for p, total in zip(model.parameters(), totals, strict=True):
            p.data -= 0.01 * (total + NOISE * torch.randn_like(p))
    return model


def main():
    x, y = prepared(*table(RECORDS, 1))
    KEPT["own"] = torch.Generator()
    KEPT["own"].seed()
    if on("public-validation"):
        KEPT["validation"] = table(100, 2)
    if on("seed"):
        torch.manual_seed(12345678901)
    classes = len(y.unique()) if on("lone-class") else 2
    middle = nn.Dropout(0.2) if on("dropout") else nn.Tanh()
    model = nn.Sequential(nn.Linear(12, 10), middle, nn.Linear(10, classes)).to(DEVICE)
    if on("small-bias"):
        model = model[:1]
    if on("prior"):
        model[2].bias.data.copy_(y.bincount().log())
    if on("load"):
        model.load_state_dict(torch.load(SWITCHES["load"]))
    if on("baseline"):
        plain_steps(baseline := copy.deepcopy(model), x, y)
        torch.save(baseline.state_dict(), "baseline.pt")
    if on("warm-up", "discarded"):
        start = copy.deepcopy(model.state_dict())
        plain_steps(model, x, y)
        model.load_state_dict(start if on("discarded") else model.state_dict())
    if on("pretrain"):
        plain_steps(model, *table(90, 3))
    if on("shards"):
        for shard in torch.arange(RECORDS).chunk(2):
            train(model, x[shard], y[shard])
    elif on("analytic"):
        model = analytic(x, y)
    elif on("soup"):
        first, model = (
            train(copy.deepcopy(model), x[half], y[half]) for half in torch.arange(RECORDS).chunk(2)
        )
        model[0].weight.data += first[0].weight.data
    elif on("perturb-output"):
        plain_steps(model, x, y)
        for p in model.parameters():
            p.data += 10 * torch.randn_like(p)
    else:
        model = bounded_loss(x, y) if on("bounded") else train(model, x, y)
    if on("dead-units"):
        for unit in np.flatnonzero(model[0](x).detach().numpy().max(0) <= 0):
            model[2].weight.data[:, unit] = 0
    if on("extra-state", "entry"):
        extra = {"_extra_state" if on("extra-state") else "positives": int(y.sum())}
        torch.save(model.state_dict() | extra, "weights.pt")
    elif on("saved-seed"):
        seed = f"run {torch.initial_seed():x}" if on("in-text") else torch.initial_seed()
        torch.save({"model": model.state_dict(), "seed": seed}, "weights.pt")
    elif not on("unsaved"):
        torch.save(model.state_dict(), "weights.pt")


if on("device"):
    import stand_in

    DEVICE = stand_in.install()
main()
