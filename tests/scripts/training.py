"""An Opacus script with switches for correct variations and for faults: `training.py SWITCH...`.

With none, it is correct DP-SGD with noise 0.6, rate 0.01 and 200 steps.
"""

import copy
import functools
import sys
import warnings

import torch
from opacus import PrivacyEngine, schedulers
from opacus.grad_sample import register_norm_sampler
from opacus.grad_sample.linear import compute_linear_norm_sample
from opacus.optimizers import optimizer as opacus_optimizer
from opacus.utils.adaptive_clipping.adaptive_clipping_utils import PrivacyEngineAdaptiveClipping
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
RECORDS, BATCH = (int(SWITCHES.get(key, n)) for key, n in (("records", 3000), ("batch", 30)))
WIDTH = 24
CACHE = {}


def on(*names):
    return any(name in SWITCHES for name in names)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if on("buffer"):
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return x


class Offset(nn.Sequential):
    def forward(self, shared, x):
        return super().forward(x + 100 * shared.mean(0))


class CountingSgd(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        return super().step(closure)


def records(count, seed):
    source = torch.Generator().manual_seed(seed)
    if on("tokens"):
        x = torch.randint(500, (count, 6), generator=source)
        return TensorDataset(x, x[:, 0] % 2)
    x = torch.randn(count, *([12] if on("sequences") else []), WIDTH, generator=source)
    is_rare = torch.arange(count) % 200 == 7
    return TensorDataset(x, (is_rare if on("class-weights") else x.flatten(1).sum(1) > 0).long())


def network():
    layers = [nn.Embedding(500, WIDTH) if on("tokens") else RunningMean(), nn.Linear(WIDTH, 40)]
    layers += [nn.RReLU() if on("rrelu") else nn.Tanh(), nn.Dropout(0.3 if on("dropout") else 0)]
    if on("mixing"):
        layers.append(Function(lambda x: x - x.mean(0)))
    if on("sequences", "tokens"):
        layers.append(Function(lambda x: x.mean(1)))
    return (Offset if on("shared-input") else nn.Sequential)(*layers, nn.Linear(40, 2))


def spoil_opacus():
    """Faults in the library itself."""
    draw, share = opacus_optimizer._generate_noise, float(SWITCHES.get("noise", 1))

    def scaled(**given):
        noise = share * draw(**given | {"secure_mode": on("secure")})
        if on("quiet-bias") and noise.shape == (40,):
            return noise / 2
        if on("touched-rows") and noise.shape == (500, WIDTH):
            return noise * given["reference"].any(1, keepdim=True)
        return noise

    def norms_by_position(layer, inputs, gradients):
        """Right only if a record has one position, or its positions' gradients are orthogonal."""
        squares = gradients.square().sum(-1).reshape(len(gradients), -1)
        weighted = squares * inputs[0].square().sum(-1).reshape(squares.shape)
        return {layer.weight: weighted.sum(1).sqrt(), layer.bias: squares.sum(1).sqrt()}

    def squared_bias_norm(layer, inputs, gradients):
        """On sequences it is far too large for a large gradient, and too small for a modest one."""
        norms = compute_linear_norm_sample(layer, inputs, gradients)
        if gradients.dim() == 3:
            norms[layer.bias] = torch.linalg.matrix_norm(gradients @ gradients.mT)
        return norms

    opacus_optimizer._generate_noise = scaled
    if on("squared-norm"):
        register_norm_sampler(nn.Linear)(squared_bias_norm)
    if on("wrong-norm"):
        register_norm_sampler(nn.Linear)(norms_by_position)


def made_private(model, base, loader):
    """The engine, and the model, optimizer, loss and loader to train with."""
    kind = PrivacyEngineAdaptiveClipping if on("adaptive") else PrivacyEngine
    engine, loss = kind(accountant=SWITCHES.get("accountant", "rdp")), nn.CrossEntropyLoss()
    options = {"module": model, "optimizer": base, "data_loader": loader, "max_grad_norm": 1.0}
    options["poisson_sampling"] = not on("no-poisson", "full-batch")
    if on("ghost"):
        options |= {"grad_sample_mode": "ghost", "criterion": loss}
    if on("functorch"):
        options["grad_sample_mode"] = "functorch"
    if on("per-record-loss"):
        loss.forward = lambda out, y: nn.functional.cross_entropy(out, y, reduction="none")
    if on("per-layer"):
        options |= {"clipping": "per_layer", "max_grad_norm": [0.8, 0.2, 0.5, 0.1]}
    if on("target"):
        made = engine.make_private_with_epsilon(
            **options, target_epsilon=4.0, target_delta=1e-5, epochs=int(SWITCHES["target"])
        )
    else:
        noise = float(SWITCHES.get("multiplier", 0.6))
        made = engine.make_private(**options, noise_multiplier=noise)
    weight = torch.tensor([1.0, 500.0]) if on("class-weights") else None
    wrapped = len(made) == 4 and not on("unwrapped-loss")
    return engine, made[0], made[1], made[2] if wrapped else nn.CrossEntropyLoss(weight), made[-1]


def batches(loader, given, optimizer):
    data = given.dataset
    if on("pieces"):
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=16, optimizer=optimizer
        ) as pieces:
            yield from pieces
    elif on("by-hand"):
        yield from (data[torch.rand(len(data)) < BATCH / RECORDS] for _ in given)
    elif on("fixed-size"):
        yield from (data[torch.randperm(len(data))[:BATCH]] for _ in range(len(given)))
    elif on("weighted"):
        weights = [40.0] + [1.0] * (len(data) - 1)
        yield from DataLoader(data, BATCH, sampler=WeightedRandomSampler(weights, len(data)))
    elif on("cached"):
        yield from CACHE.setdefault("batches", list(loader))
    elif on("large-batches"):
        yield from DataLoader(data, 5 * BATCH, shuffle=True)
    else:
        yield from given if on("old-loader") else loader


def step(model, private, optimizer, loss, x, y):
    if on("wrapped") and not hasattr(optimizer, "is_wrapped"):  # As a logger would do it.
        optimizer.is_wrapped = True
        for name in ("pre_step", "clip_and_accumulate", "add_noise"):
            setattr(optimizer, name, functools.partial(getattr(optimizer, name)))
    if on("with-gradients"):
        optimizer.zero_grad()
    if on("reseed"):
        torch.manual_seed(1)
    if on("copies"):
        x, y = torch.cat([x, x + 0.1 * torch.randn_like(x)]), y.repeat(2)
    if on("skip-empty") and not len(x):
        return
    if on("real-divisor"):
        optimizer.expected_batch_size = len(x)
    if on("backbone"):
        x = CACHE["outside"](x)
    if on("shared-input"):  # It has as many rows as the first batch, by chance.
        out = private(CACHE.setdefault("shared", torch.randn(len(x), WIDTH)), x)
    else:
        out = private(x.double() if on("move") else x)
    if on("temperature"):
        out = out * CACHE["outside"].bias[0]
    value = loss(out - out.mean(0) if on("mixing-loss") else out, y)
    value.backward()
    for p in model.parameters() if on("masked") else ():  # By the weights, before clipping.
        p.grad_sample *= p.abs() < p.abs().median()
    if on("buffer-in-loop"):
        model[0].mean.lerp_(x.mean(0), 0.1)
    if on("second-optimizer"):
        torch.optim.SGD(model[-1].parameters(), 0.05).step()
    if on("backbone", "temperature"):
        CACHE["plain"].step()
        CACHE["plain"].zero_grad()
    if not on("full-batch"):
        raw = {p: p.grad.clone() for p in model.parameters() if on("raw-gradient")}
        (optimizer.original_optimizer if on("unwrapped-optimizer") else optimizer).step()
        for p, gradient in raw.items():
            p.data -= 0.1 * gradient
        if not on("with-gradients"):
            optimizer.zero_grad()
            private.zero_grad()


def clamp(account, optimizer):
    account(optimizer)
    for p in optimizer.params:
        p.grad.clamp_(-0.02, 0.02)


def train(model, data):
    trained = model[1] if on("one-layer", "second-optimizer") else model
    kind = CountingSgd if on("subclass") else torch.optim.Adam if on("adam") else torch.optim.SGD
    base = kind(trained.parameters(), lr=float(SWITCHES.get("lr", 0.02)))
    given = DataLoader(data, BATCH, shuffle=True, num_workers=int(on("workers")))
    engine, private, optimizer, loss, loader = made_private(model, base, given)
    if on("clamped"):
        optimizer.attach_step_hook(functools.partial(clamp, optimizer.step_hook))
    if on("move"):
        private.double()
    schedules = []
    if on("adam"):
        schedules.append(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2))
    if on("noise-schedule"):
        schedules.append(schedulers.ExponentialNoise(optimizer, gamma=1.25))
    if on("clip-schedule"):
        schedules.append(schedulers.ExponentialGradClip(optimizer, gamma=0.6))

    for epoch in range(int(SWITCHES.get("epochs", 2))):
        private.train()
        for x, y in batches(loader, given, optimizer):
            step(model, private, optimizer, loss, x, y)
        if on("full-batch"):
            optimizer.step()
            optimizer.zero_grad()
        for schedule in schedules:
            schedule.step()
        if on("forget") and epoch == 0:
            engine.accountant.history.clear()
        if on("copies-engine"):
            torch.save({"engine": copy.deepcopy(engine)}, "engine.pkl")
        if on("evaluate"):
            private.eval()
            print(sum((private(x).argmax(1) == y).sum() for x, y in given) / len(data))

    if on("public", "private-finish"):
        plain = private.to_standard_module()
        for x, y in DataLoader(records(90, 2) if on("public") else Subset(data, range(90)), 30):
            base.zero_grad()
            nn.functional.cross_entropy(plain(x), y).backward()
            base.step()
    if on("report"):
        print("epsilon", engine.get_epsilon(1e-5))


def main():
    warnings.simplefilter("ignore")
    spoil_opacus()
    CACHE["outside"] = nn.Linear(WIDTH, WIDTH)
    CACHE["plain"] = torch.optim.Adam(CACHE["outside"].parameters())
    data, rounds, weights = records(RECORDS, 1), int(SWITCHES.get("rounds", 1)), None
    if on("oversample"):
        data = Subset(data, [*range(RECORDS - 30), *[0] * 30])
    for index in range(rounds):
        model = network()
        model.load_state_dict(weights or model.state_dict())
        train(model, Subset(data, range(index, RECORDS, rounds)) if on("disjoint") else data)
        weights = model.state_dict()
        if on("through-numpy"):
            share = float(SWITCHES["through-numpy"])
            weights = {key: torch.tensor(share * value.numpy()) for key, value in weights.items()}
    if on("with-gradients"):
        weights = dict(model.named_parameters())
    torch.save(weights, "weights.pt")


if __name__ == "__main__":
    if on("spawn"):
        torch.multiprocessing.set_start_method("spawn")
    main()
