"""Tests on the stand-in device. They share a process apart, as torch cannot forget a device."""

import functools
import gc
import os
import traceback
from unittest import mock

import cloudpickle
import loky
import stand_in


def on_device(test):
    """Run `test` there, in its own folder, without the figures and most stops.

    It calls `stand_in.install` itself. Its arguments are pickled, so they cannot be fixtures.
    """

    @functools.wraps(test)
    def apart(**arguments):
        call = cloudpickle.dumps(functools.partial(test, **arguments))
        if failure := _process().submit(_failure, call, os.getcwd()).result():
            raise AssertionError(failure)

    return apart


@functools.cache
def _process():
    return loky.ProcessPoolExecutor(1, env={"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"})


def _failure(call, folder):
    os.chdir(folder)
    stand_in.install()
    gc.collect()
    gc.freeze()  # Each audit on a device collects garbage, which is slow among all the imports.
    try:
        with (
            mock.patch("dpaudit.reports.page.write", lambda result, points, folder: folder),
            mock.patch("dpaudit.adversaries.base.Adversary.stops", 2),
        ):
            cloudpickle.loads(call)()
    except BaseException:  # Pytest's own failures are no `Exception`, and cannot be pickled.
        return traceback.format_exc()
    return None
