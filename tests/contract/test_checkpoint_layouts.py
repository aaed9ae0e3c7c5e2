"""Checkpoints are read as people save them, and nothing in them is executed."""

import argparse
import collections
import copy
import gzip
import io
import pickle
import random
import sys
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from dpaudit.core.errors import AuditError
from dpaudit.readers.checkpoints import load_into, read_state
from dpaudit.readers.pickled_values import Unread
from dpaudit.readers.weight_entries import weights
from dpaudit.readers.weight_files import contents

pytestmark = pytest.mark.filterwarnings("ignore")
FILE = Path("saved.pt")


def network():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


MODEL = network()
STATE = MODEL.state_dict()
ARRAYS = {key: tensor.numpy() for key, tensor in STATE.items()}


def optimizer():
    model = network()
    adam = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 4)).sum().backward()
    adam.step()
    return adam


def assert_holds(source, state=STATE):
    found = read_state(source)
    assert found.keys() == state.keys()
    for key, tensor in state.items():
        assert found[key].dtype == tensor.dtype and found[key].shape == tensor.shape
        assert found[key].tolist() == tensor.tolist()


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def extras():
    adam = optimizer()
    schedule = torch.optim.lr_scheduler.StepLR(adam, 2)
    cycle = []
    cycle += [cycle, cycle]
    return {
        "loss": torch.tensor(0.5, requires_grad=True),
        "val_losses": torch.rand(7),
        "class_weights": torch.rand(2),
        "o": adam.state_dict(),
        "whole": adam,
        "s": [schedule, schedule.state_dict()],
        "seeds": [random.getstate(), np.random.default_rng(0), torch.get_rng_state()],
        "metrics": {"confusion": torch.rand(2, 2), "val.auc": torch.rand(3)},
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), kind=nn.ReLU, mean=torch.rand(1, 3)),
        "hyper_parameters": {"backbone": nn.Linear(2, 2), "device": torch.device("cpu")},
        "criterion": nn.CrossEntropyLoss(torch.rand(2)),
        "odd": [{1, 2}, frozenset([3]), {(1, 2): b"", None: 1j}, cycle, torch.eye(2).to_sparse()],
        "arrays": [np.array([None, 1]), np.array(["a"]), np.datetime64("2020"), np.zeros((0, 2))],
        "payload": Call(Path("ran").touch),
        "other payload": Call(exec, "open('ran', 'w')"),
    }


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_weights_among_anything_else(protocol, zipped):
    saved = extras() | {"net": STATE}
    torch.save(saved, FILE, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_holds(FILE)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "saved",
    [
        *({key: STATE, "loss": torch.ones(())} for key in ("model_state", "weights", "module", 7)),
        {"run": {"best_loss": STATE}},
        (STATE, optimizer().state_dict(), 3, torch.rand(2, 2)),
        [STATE, 0.5],
        argparse.Namespace(net=STATE, epoch=3),
        {**STATE, "loss": torch.ones(()), "epoch": 3},
        {"model": ARRAYS},
        MODEL,
        Call(collections.OrderedDict, [list(item) for item in STATE.items()]),  # As in Python 2.
        nn.DataParallel(MODEL),
        {"head": MODEL[2], "state_dict": STATE, "again": STATE},
        {"net": MODEL.state_dict(keep_vars=True)},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_weights_wherever_they_are(saved, zipped):
    torch.save(saved, FILE, _use_new_zipfile_serialization=zipped)
    assert_holds(FILE)
    assert torch.equal(load_into(network(), FILE)[0].weight, STATE["0.weight"])


def test_weights_with_plain_names_and_in_memory():
    state = {"w": torch.rand(3), "a/b%2F": torch.rand(())}
    saved = {"fitted": state, "mean": torch.rand(3), "best": {"f1": torch.rand(())}}
    torch.save(saved, FILE)
    for source in (FILE, saved, (state, 3)):
        assert_holds(source, state)


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez(file, **ARRAYS),
        lambda file: np.savez_compressed(file, **ARRAYS, loss=0.5, epoch=3, note="text"),
        lambda file: np.savez(file, **ARRAYS, args=Call(Path("ran").touch)),
        lambda file: np.savez(file, **{f"net/{k}": v for k, v in ARRAYS.items()}, extra=[1.0]),
        lambda file: np.savez(file, model=ARRAYS),
        lambda file: np.save(file, ARRAYS),
        lambda file: pickle.dump({"net": STATE, "x": Call(Path("ran").touch)}, file),
        lambda file: pickle.dump(ARRAYS, file, 5),
        lambda file: pickle.dump(
            {k: v.astype(v.dtype.newbyteorder(">"), order="F") for k, v in ARRAYS.items()}, file, 2
        ),
    ],
)
def test_numpys_files_and_plain_pickles(save):
    with FILE.open("wb") as file:
        save(file)
    assert_holds(FILE)
    assert not Path("ran").exists()


def test_an_array_whose_axes_were_swapped():
    array = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    FILE.write_bytes(pickle.dumps({"weight": array}, 5))
    assert_holds(FILE, {"weight": torch.from_numpy(array)})


def test_a_note_among_the_weights_is_loaded_only_into_a_model_that_has_it():
    np.savez("saved.npz", **ARRAYS, step=5, epoch=2)
    assert torch.equal(load_into(network(), "saved.npz")[0].bias, STATE["0.bias"])
    model = network()
    model.register_buffer("epoch", torch.tensor(0))
    assert load_into(model, "saved.npz").epoch == 2
    np.savez("saved.npz", **ARRAYS, temperature=2.0)
    with pytest.raises(AuditError, match="no place for the checkpoint's 'temperature'"):
        load_into(network(), "saved.npz")


@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_dense_tensor(zipped):
    grid, marked = torch.arange(24.0).reshape(4, 6), torch.rand(2)
    marked.note = "x"
    types = (torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float64, torch.int64)
    kinds = [grid.to(dtype) for dtype in (*types, torch.uint16, torch.float8_e4m3fn)]
    kinds += [grid.T, grid[1:, ::2], grid[0].expand(3, 6), grid[:0], torch.empty(0), marked]
    kinds += [(grid * 1j).conj(), (grid * 1j).conj().imag]
    state = {f"{index}.weight": tensor for index, tensor in enumerate(kinds)}
    torch.save(state, FILE, _use_new_zipfile_serialization=zipped)
    assert_holds(FILE, state)


def test_no_name_in_a_file_is_imported(monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    whole = pickle.dumps({"net": ARRAYS, "kind": argparse.Namespace()}, 2)
    FILE.write_bytes(whole.replace(b"argparse", b"planted"))
    assert_holds(FILE)
    assert "planted" not in sys.modules and not Path("ran").exists()


def test_contents_are_flat_and_outlast_the_file():
    model = network()
    model[0].weight.summed_grad = torch.ones(3, 4)
    saved = {
        "model": model.state_dict(keep_vars=True),
        "ema": STATE,
        "optimizer": optimizer().state_dict(),
        "log": [{"val/loss": np.float32(0.5)}, {1: "a", "1": "b"}],
        "args": argparse.Namespace(lr=0.1),
        "graph": torch.eye(2).to_sparse(),
    }
    torch.save(saved, FILE)
    found = contents(FILE)
    FILE.write_bytes(b"")
    assert torch.equal(found["ema/0.weight"], STATE["0.weight"])
    assert found["optimizer/state/0/exp_avg"].shape == (3, 4)
    assert found["model/0.weight/__attributes__/summed_grad"].sum() == 12
    assert (found["log/0/val%2Floss"], found["args/lr"]) == (0.5, 0.1)
    assert [value for key, value in found.items() if key.startswith("log/1/")] == ["a", "b"]
    assert found["graph"] == Unread("sparse tensor")
    states = weights(found)
    assert list(states) == ["ema", "model"] and states["model"].keys() == STATE.keys()


@pytest.mark.parametrize(
    "saved",
    [optimizer().state_dict(), {"loss": torch.rand(3), "cpu": torch.get_rng_state()}, 3, None],
)
def test_a_file_without_weights(saved):
    torch.save(saved, FILE)
    assert weights(contents(FILE)) == {}
    with pytest.raises(AuditError, match="no state dict"):
        read_state(FILE)


@pytest.mark.parametrize(
    ("saved", "names"),
    [
        ({"state_dict": STATE, "ema": copy.deepcopy(STATE)}, "'ema', 'state_dict'"),
        ({"G": STATE, "D": nn.Linear(2, 1).state_dict()}, "'D', 'G'"),
        ({"G": STATE, "D": {"w": torch.rand(2, 2)}}, "'D', 'G'"),
        ({"model": STATE, "best_loss": network().state_dict()}, "'best_loss', 'model'"),
        ({"model": STATE, "callbacks": {"EMA": network()}}, "'callbacks/EMA', 'model'"),
        ({"net": STATE, "ema": [torch.rand(3, 4)]}, "'ema', 'net'"),
        ({**STATE, "teacher": network().state_dict()}, "its top level, 'teacher'"),
        ([network().state_dict() for _ in range(50)], "and 45 more"),
    ],
)
def test_two_models_are_never_guessed_between(saved, names):
    torch.save(saved, FILE)
    with pytest.raises(AuditError, match=f"several state dicts.*{names}.*Save the one") as error:
        load_into(network(), FILE)
    assert len(str(error.value)) < 250


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (0, (5,), (1,)),
        (1, (4,), (1,)),
        (-1, (2,), (1,)),
        (3, (2,), (-9,)),
        (0, (2, 2), (1 << 40, 1)),
        (0, (5,), (1 << 62,)),
        (0, (-1,), (1,)),
        (0, (2, 2), (1,)),
        (0, (1 << 20, 1 << 20), (0, 0)),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_tensor_stays_within_its_numbers(offset, shape, strides, zipped):
    rebuild, (storage, *_) = torch.ones(4).__reduce_ex__(2)
    saved = {"weight": Call(rebuild, storage, offset, shape, strides, False, {})}
    torch.save(saved, FILE, _use_new_zipfile_serialization=zipped)
    with pytest.raises(AuditError, match="is damaged"):
        read_state(FILE)


def test_objects_that_unfold_without_end_are_read_at_once():
    wide = [1]
    for _ in range(100):
        wide = [wide] * 10
    torch.save({"net": STATE, "wide": wide}, FILE)
    assert_holds(FILE)
    looped = network()
    looped.itself = looped
    torch.save(looped, FILE)
    assert contents(FILE) == {"": Unread("module that contains itself")}


def archive(*names):
    with zipfile.ZipFile(raw := io.BytesIO(), "w") as zipped:
        for name in names:
            zipped.writestr(name, "{}")
    return raw.getvalue()


def written(save, value):
    save(value, raw := io.BytesIO())
    return raw.getvalue()


OTHER_FORMATS = {
    "HDF5": lambda: b"\x89HDF\r\n\x1a\n" + bytes(99),
    "Keras": lambda: archive("config.json", "model.weights.h5"),
    "ONNX": lambda: b"\x08\x08\x12\x07pytorch\x1a\x052.1.0",
    "GGUF": lambda: b"GGUF\x03\0\0\0" + bytes(99),
    "msgpack": lambda: b"\x81\xa6params\x80",
    "TorchScript": lambda: written(torch.jit.save, torch.jit.script(nn.Linear(2, 2))),
    "joblib": lambda: written(joblib.dump, ARRAYS),
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "text": lambda: b'{"abcd":{"weight": [1]}}',
    "gzip": lambda: gzip.compress(written(torch.save, STATE)),
    "ZIP archive": lambda: archive("run/model.pt"),
    "not from torch": lambda: bytes(range(255, 0, -1)),
    "sparse": lambda: written(torch.save, {"fc.weight": torch.eye(2).to_sparse()}),
    "meta": lambda: written(torch.save, nn.Linear(2, 2, device="meta").state_dict()),
}


@pytest.mark.parametrize("kind", OTHER_FORMATS)
def test_another_format_is_unsupported_and_not_damaged(kind):
    FILE.write_bytes(OTHER_FORMATS[kind]())
    with pytest.raises(AuditError, match=f"unsupported format: .*{kind}") as error:
        read_state(FILE)
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize(
    "save",
    [
        lambda: torch.save(STATE, FILE),
        lambda: torch.save(STATE, FILE, _use_new_zipfile_serialization=False),
        lambda: save_file(STATE, FILE),
        lambda: FILE.write_bytes(written(lambda arrays, file: np.savez(file, **arrays), ARRAYS)),
        lambda: FILE.write_bytes(pickle.dumps(ARRAYS)),
    ],
)
def test_a_truncated_file_is_damaged(save):
    save()
    whole = FILE.read_bytes()
    for length in [*range(2, 20), *range(0, len(whole), 97), len(whole) - 1]:
        FILE.write_bytes(whole[:length])
        with pytest.raises(AuditError, match="is damaged"):
            read_state(FILE)
