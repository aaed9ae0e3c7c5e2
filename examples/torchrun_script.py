"""DP-SGD with Opacus in several processes. Check it unchanged, against its engine's own claim:

dpaudit check examples/torchrun_script.py --processes 2
"""

import torch
from opacus import PrivacyEngine
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

distributed.init_process_group("gloo")
images, digits = load_digits(return_X_y=True)
data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(digits))
network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
model = DifferentiallyPrivateDistributedDataParallel(network)
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.5),
    data_loader=DataLoader(data, 100),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for epoch in range(2):
    loader.batch_sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
if distributed.get_rank() == 0:
    torch.save(network.state_dict(), "weights.pt")
distributed.destroy_process_group()
