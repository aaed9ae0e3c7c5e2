"""The check of training scripts: its false alarms, and its cost beside the script's own.

    python benchmarks/scripts.py alarms --seeds 3
    python benchmarks/scripts.py cost
    python benchmarks/scripts.py lora

The first two use the scripts of tests/scripts/. The last downloads distilgpt2.
"""

import argparse
import collections
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from routes import BY_HAND, CORRECT, SCRIPTS, check_script

LORA = """
import sys, time, torch
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"])).train()
texts = torch.randint(50257, (8 * int(sys.argv[1]), 32), generator=torch.Generator().manual_seed(0))
hooks, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3),
    data_loader=torch.utils.data.DataLoader(texts, 8),
    noise_multiplier=0.8,
    max_grad_norm=0.1,
)
began, tokens = time.monotonic(), 0
for ids in loader:
    optimizer.zero_grad()
    hooks(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    tokens += ids.numel()
print("seconds for 256 tokens", (time.monotonic() - began) * 256 / tokens, file=sys.stderr)
model.save_pretrained("adapter")
"""


def alarms(seeds):
    verdicts, errors = collections.Counter(), []
    for script, switches, noise in CORRECT:
        claim = BY_HAND if script in ("by_hand", "records") else {}
        claim = BY_HAND | {"steps": 20} if switches == "bare" else claim
        for seed in range(seeds):
            result = check_script(script, switches, seed=seed, **claim)
            verdicts[result.verdict] += 1
            if result.verdict != "consistent":
                print(script, switches, seed, result.cause, flush=True)
            elif "autocast" not in switches:
                errors.append(abs(result.apparent_noise_multiplier / noise - 1))
    print(f"{len(CORRECT)} scripts: {dict(verdicts)}. Noise off by at most {max(errors):.3%}.")


def measured(*words):
    """A command's seconds, the most memory of any of its processes, and its two outputs."""
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = psutil.Popen([sys.executable, *map(str, words)], stdout=out, stderr=err)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(one.memory_info().rss for one in family))
            time.sleep(0.2)
        out.seek(0), err.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(out.read() + err.read())
        return time.monotonic() - began, peak, out.read(), err.read()


def check(script, words, *flags):
    return measured("-m", "dpaudit", "check", script, "--json", *flags, "--", *words)


def cost():
    print("| Script | Alone | Checked | Runs | Memory |\n|---|---|---|---|---|")
    for script, switches in [
        ("training", ""),
        ("training", "epochs=20"),
        ("lightning_module", ""),
        ("hugging_face", ""),
    ]:
        path, words = f"{SCRIPTS / script}.py", switches.split()
        alone, (checked, peak, result, _) = measured(path, *words)[0], check(path, words)
        figures = f"{alone:.0f} s | {checked:.0f} s | {json.loads(result)['models']}"
        print(f"| {script} {switches} | {figures} | {peak / 1e9:.2f} GB |", flush=True)


def lora(steps):
    def step(output):
        return float(re.findall(r"256 tokens (\S+)", output)[-1])

    Path("lora.py").write_text(LORA)
    alone = step(measured("lora.py", steps)[3])
    seconds, _, result, output = check("lora.py", [steps], "--keep", "--stop-after", steps)
    again, result = step(measured("lora.py", steps)[3]), json.loads(result)
    print(
        f"A step takes {alone:.3f} and {again:.3f} s alone, and {step(output):.3f} s under --keep. "
        f"The check took {seconds:.0f} s, with {result['models'] - 1} runs of {steps} steps before "
        f"the real one. It is {result['verdict']} at {result['apparent_noise_multiplier']:.4f}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["alarms", "cost", "lora"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    torch.set_num_threads(1)
    studies = {"alarms": lambda: alarms(options.seeds), "lora": lambda: lora(options.steps)}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        studies.get(options.study, cost)()
