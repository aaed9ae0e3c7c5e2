"""The built-in pictures. The CIFAR-10 files are made here, in the layout of the binary version."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import experiment_for, write_cifar
from sklearn.datasets import load_digits

from dpaudit import AuditError
from dpaudit.tasks import data


def test_the_digits_are_scikit_learns():
    (inputs, targets), found = load_digits(return_X_y=True), data.digits(None)
    np.testing.assert_array_equal(found.inputs, inputs / 16)
    np.testing.assert_array_equal(found.targets, targets)


@pytest.mark.parametrize("folder", ["here", "here/cifar-10-batches-bin"])
def test_cifar_10_is_read_in_order_and_says_so(folder):
    records = write_cifar("here/cifar-10-batches-bin", 4)
    found = data.cifar_10(folder)
    np.testing.assert_array_equal(found.targets, records[:, 0])
    green = records[:, 1 + 1024 + 32 * 5 + 7]
    np.testing.assert_allclose(found[np.arange(20)].inputs[:, 1, 5, 7], green / 255, rtol=1e-6)
    assert "20 pictures from data_batch_1.bin" in found.read[0] and "50,000" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data_batch_1", pickle.dumps({}), "pickles are never loaded"),
        ("other.bin", b"1", "no such file"),
        ("data_batch_1.bin", b"", "empty"),
        ("data_batch_1.bin", bytes(3074), "cut short"),
        ("data_batch_1.bin", b"\x0a" + bytes(3072), "label from 0 to 9"),
        ("data_batch_1.bin", bytes(3073 * 10_001), "limit of 10,000"),
    ],
    ids=range(6),
)
def test_anything_else_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(AuditError, match=message):
        data.cifar_10(".")


def test_the_published_widths_are_the_defaults():
    def widths(**task):
        return experiment_for({"task": task}).recipe.task.hidden

    assert widths(model="resnet") == [64, 128, 256, 512] and widths(model="convnet") == [120, 84]
    assert widths(model="resnet", hidden=[8]) == [8] and widths() == [32]
