"""What `replay` recovers of an epsilon of 4, and its verdict on training with 40% of the noise.

The network and the data are those of attacks/replay.toml.
"""

import tempfile
import tomllib
from pathlib import Path

import dpaudit
from dpaudit.core.rounding import down

RECIPE = tomllib.loads((Path(__file__).parents[1] / "attacks/replay.toml").read_text())
DPZERO = RECIPE["mechanism"]
ZOGD = {key: value for key, value in DPZERO.items() if key != "batch_size"}
ZOGD |= {"name": "noisy-zogd", "learning_rate": 100.0, "clip": 0.1, "directional_share": 1.0}
PAZO = DPZERO | {"name": "pazo", "directions": 1}
# Each with its models and its number of seeds.
METHODS = {
    "DPZero": (DPZERO, 2000, 3),
    "Noisy-ZOGD, directional": (ZOGD, 2000, 3),
    "Noisy-ZOGD, projected": (ZOGD | {"radius": 3.0}, 500, 1),
    "Noisy-ZOGD, half isotropic": (ZOGD | {"directional_share": 0.5}, 2000, 1),
    **{
        f"PAZO, {variant}": (PAZO | {"variant": variant}, 2000, 1)
        for variant in ("mix", "fisher", "subspace", "orthonormal-subspace", "select")
    },
}


def audit(mechanism, **settings):
    if mechanism["name"] == "noisy-zogd":  # It uses every record in every step.
        settings["task.records"] = 128
    with tempfile.TemporaryDirectory() as out:
        return dpaudit.run(RECIPE | {"mechanism": mechanism}, settings, out=out, progress=False)


if __name__ == "__main__":
    print("| Method | Models | Gaussian epsilon, by seed | At 40% of the noise, with 500 models |")
    print("|---|---|---|---|")
    for name, (mechanism, models, seeds) in METHODS.items():
        results = [audit(mechanism, models=models, seed=seed) for seed in range(seeds)]
        key = "noise_std" if mechanism["name"] == "noisy-zogd" else "noise_multiplier"
        noise = results[0].recipe["mechanism"][key]
        short = {f"mechanism.{key}": 0.4 * noise, f"claim.{key}": noise}
        verdict = audit(mechanism, models=500, **short).verdict
        found = ", ".join(down(result.epsilon_gaussian, 2) for result in results)
        print(f"| {name} | {models:,} | {found} | `{verdict}` |", flush=True)
