"""What differs off Linux: how processes start, and how a command is split into words."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from dpaudit import AuditError
from dpaudit.blackbox.crafted.trainers import command, loading
from dpaudit.execution.processes import IsolatedPool

LOADER = """
import collections, multiprocessing, threading
import torch
from torch.utils.data import DataLoader, Dataset

Batch = collections.namedtuple("Batch", "values shift")
shift, lock = 0, {lock}

class Doubled(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 2 * index + shift if lock else None

def start(worker):
    global shift
    shift = 10

def collate(values):
    return Batch(torch.tensor(values), shift)

def train(method, _):
    if method:
        multiprocessing.set_start_method(method)
    loader = DataLoader(Doubled(), 2, num_workers=1, collate_fn=collate, worker_init_fn=start)
    return [(batch.values.tolist(), type(batch) is Batch) for batch in loader]
"""
BATCHES = [([10, 12], True), ([14, 16], True)]


def in_the_sandbox(target, method):
    def prepare():
        train = loading.function(target, "train(method, _)")
        return lambda method: train(method, None)

    with IsolatedPool(prepare, 1, 120) as sandbox:
        return next(sandbox.map([method]))[1]


@pytest.mark.slow_except("None")
@pytest.mark.parametrize("method", [None, "spawn", "forkserver"])
def test_a_checked_files_loader_has_workers_under_every_start_method(method):
    Path("own.py").write_text(LOADER.format(lock="threading.Lock()"))  # No pickle can hold it.
    assert in_the_sandbox("own.py:train", method) == BATCHES


@pytest.mark.slow
def test_so_has_a_notebooks():
    notebook = {"__name__": "__main__"}
    exec(LOADER.format(lock=True).replace('shift")', 'shift", module="__main__")'), notebook)
    assert in_the_sandbox(notebook["train"], "spawn") == BATCHES


@pytest.mark.parametrize(
    ("platform", "text", "words"),
    [
        ("win32", r"C:\env\python.exe .\new\train.py", [r"C:\env\python.exe", r".\new\train.py"]),
        ("win32", r'"C:\My Tools\t.exe" \\host\a\ b', [r"C:\My Tools\t.exe", "\\\\host\\a\\", "b"]),
        ("win32", r"""t --in="C:\O'Neil\" 'D:\a b'""", ["t", "--in=C:\\O'Neil\\", r"D:\a b"]),
        ("win32", r"t C:\a#1", ["t", r"C:\a#1"]),
        ("linux", r"my\ tool 'a\b' #1", ["my tool", r"a\b", "#1"]),
    ],
)
def test_a_backslash_escapes_only_off_windows(platform, text, words, monkeypatch):
    monkeypatch.setattr(command, "sys", SimpleNamespace(platform=platform))
    assert command.words_of(text + " {records} {weights}") == [*words, "{records}", "{weights}"]
    with pytest.raises(AuditError, match="cannot be split"):
        command.words_of('"t {records} {weights}')
