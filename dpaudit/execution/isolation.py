"""Keeping this process, and all that it starts, from changing any file.

On Linux the process gets its own view of the file system, in which every write lands in a scratch
folder. Where that is not allowed, it works in a copy of its folder and may write nowhere else.
"""

import contextlib
import ctypes
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dpaudit.core.errors import AuditError

QUIET_LOGGERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
"""The environment in which the usual experiment loggers send nothing."""

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_KERNELS = tuple(map(Path, ("/proc", "/sys", "/dev")))
_LARGEST_COPY = 1 << 26
_WRITING = os.O_WRONLY | os.O_RDWR
_CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree")


@dataclass
class Sandbox:
    layers: dict[Path, Path] = field(default_factory=dict)
    """For each folder, where its changes go."""
    copy: tuple[Path, Path] | None = None
    """The real working folder and its copy, if there are no layers."""
    is_sealed: bool = True
    """Whether the kernel enforces it, so that it holds for native code and other programs too."""

    def seen(self, path: Path) -> Path:
        """The path by which this process should know a file."""
        if self.copy and path.is_relative_to(self.copy[0]):
            return self.copy[1] / path.relative_to(self.copy[0])
        return path

    def writable(self, path: Path) -> Path:
        """That path, for a file that is to be changed."""
        if self.copy and not self._covers(path):
            raise AuditError(
                f"--data: {path.name} is outside the working folder, where this system cannot give "
                "a run its own copy. Run from a folder that holds it."
            )
        if self.copy and (seen := self.seen(path)).resolve() != seen:
            seen.unlink()
            shutil.copyfile(path, seen)
        return self.seen(path)

    def hide(self, path: Path) -> None:
        """Take a file or folder out of this process's view."""
        if not self._covers(path):
            raise AuditError(f"{path.name} is outside the sandbox.")
        if (seen := self.seen(path)).is_dir() and not seen.is_symlink():
            shutil.rmtree(seen)
        else:
            seen.unlink(missing_ok=True)

    def _covers(self, path: Path) -> bool:
        """Whether to remove it leaves the real one. A copy has links to some real folders."""
        if self.copy is None:
            return any(map(path.resolve().is_relative_to, self.layers))
        return self.seen(path).parent.resolve().is_relative_to(self.copy[1])

    def changed(self) -> Iterator[Path]:
        """The files that have been written."""
        for folder, layer in self.layers.items():
            yield from (
                folder / one.relative_to(layer) for one in layer.rglob("*") if one.is_file()
            )
        if self.copy:
            for path in self.copy[1].rglob("*"):
                real = self.copy[0] / path.relative_to(self.copy[1])
                if path.is_file() and not (real.exists() and _stamp(real) == _stamp(path)):
                    yield path


@dataclass(frozen=True)
class Isolated:
    """A factory whose worker is to enter a sandbox before it starts."""

    prepare: Callable[[], Any]

    def __call__(self) -> Any:
        return self.prepare()


def enter(scratch: Path, open_to: Path | None = None) -> Sandbox:
    """From now on, write only to `scratch`, and to `open_to`, which others are to read."""
    scratch.mkdir(parents=True, exist_ok=True)
    os.environ.update(QUIET_LOGGERS)
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return _layered(scratch, open_to)
    return _copied(scratch, open_to or scratch)


def remove(scratch: Path) -> None:
    """Remove a scratch folder, in which the kernel leaves folders that nobody may enter."""
    for locked in scratch.glob("**/work-*/work"):
        locked.chmod(stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)


def _call(name: str, *arguments: Any) -> int:
    words = [os.fsencode(one) if isinstance(one, str | Path) else one for one in arguments]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"{name} failed")
    return result


def _held(path: Path) -> Path:
    """A name for a folder that stays good when something is mounted over it."""
    return Path(f"/proc/self/fd/{os.open(path, os.O_PATH)}")


def _layered(scratch: Path, open_to: Path | None) -> Sandbox:
    here, user, group, options = Path.cwd(), os.getuid(), os.getgid(), ""
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        if (here.stat().st_uid, here.stat().st_gid) != (user, group):
            raise  # Files of another owner or group could not be changed in a layer.
        _call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        options = ",userxattr"
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    names = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    mounts = {Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), name)) for name in names}
    folders = [*_without_mounts(Path("/"), mounts), Path("/dev/shm")]
    if not any(map(here.is_relative_to, folders)):
        raise OSError("The working folder has a mount in it.")
    if options:  # A change would copy the folders above it, and their owners are unknown here.
        above = {here, Path.home()} - set(folders)
        folders += sorted(one for one in above if any(map(one.is_relative_to, folders)))
    lower, sandbox = {one: _held(one) for one in folders if one.is_dir()}, Sandbox()
    shared, store = open_to and _held(open_to), _held(scratch)

    def cover(index: int, folder: Path) -> Path:
        upper, work = store / f"changes-{index}", store / f"work-{index}"
        for one in (upper, work):
            one.mkdir(exist_ok=True)
        upper.chmod(folder.stat().st_mode | stat.S_IRWXU)
        layers = f"lowerdir={lower[folder]},upperdir={upper},workdir={work},volatile{options}"
        _call("mount", "overlay", folder, "overlay", 0, layers)
        return upper

    for index, folder in enumerate(lower):
        with contextlib.suppress(OSError):
            try:
                sandbox.layers[folder] = cover(index, folder)
            except OSError:
                if sandbox.layers or store != (store := _in_memory(scratch, store)):
                    sandbox.layers[folder] = cover(index, folder)
    if not any(map(here.is_relative_to, sandbox.layers)):
        raise OSError("The working folder cannot be covered.")
    if open_to:
        _call("mount", shared, open_to, None, _BIND | _RECURSIVE, None)
    for mount in mounts:  # What no layer covers can only be read.
        if not any(map(mount.is_relative_to, (*_KERNELS, *sandbox.layers))):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                kept = os.statvfs(mount).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
                _call("mount", None, mount, None, _REMOUNT | _BIND | _READ_ONLY | kept, None)
    os.chdir(here)
    return sandbox


def _in_memory(scratch: Path, store: Path) -> Path:
    """A store for the layers where the disk cannot hold them, as in a container."""
    if not scratch.is_mount():
        _call("mount", "tmpfs", scratch, "tmpfs", 0, None)
        return _held(scratch)
    return store


def _without_mounts(folder: Path, mounts: set[Path]) -> Iterator[Path]:
    """The largest folders that have no mount inside them."""
    if folder in _KERNELS or folder.is_symlink() or not os.path.isdir(folder):
        return
    if not any(mount != folder and mount.is_relative_to(folder) for mount in mounts):
        if not os.statvfs(folder).f_flag & os.ST_RDONLY:
            yield folder
    elif os.access(folder, os.R_OK | os.X_OK):
        for part in sorted(folder.iterdir()):
            yield from _without_mounts(part, mounts)


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _copied(scratch: Path, allowed: Path) -> Sandbox:
    real, copy = Path.cwd(), scratch.resolve() / "folder"

    def linked(folder: str, names: list[str]) -> list[str]:
        """Link to what is large and unlikely to be written: data, environments and history."""
        paths = [Path(folder, name) for name in names]
        large = [
            path
            for path in paths
            if path.name == ".git"
            or os.path.exists(path / "pyvenv.cfg")
            or allowed.is_relative_to(path)
            or not (path.is_dir() or path.is_file())
            or path.is_symlink()
            or path.stat().st_size > _LARGEST_COPY
        ]
        (inner := copy / Path(folder).relative_to(real)).mkdir(parents=True, exist_ok=True)
        for path in large:
            (inner / path.name).symlink_to(path)
        return [path.name for path in large]

    shutil.copytree(real, copy, ignore=linked, dirs_exist_ok=True)
    os.chdir(copy)
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    sys.dont_write_bytecode, places = True, (allowed.resolve(), Path("/dev"))

    def guard(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES and not (event == "open" and arguments[2] & _WRITING):
            return
        for name in arguments[: 1 + (event == "os.rename")]:
            is_path = isinstance(name, str | os.PathLike)
            if is_path and not any(map(Path(name).resolve().is_relative_to, places)):
                raise AuditError(
                    f"The code would change {name}, which is outside its folder or is large. "
                    "This system cannot redirect that, so write a new file by a relative path."
                )

    sys.addaudithook(guard)
    return Sandbox(copy=(real, copy), is_sealed=_sealed(places))


def _sealed(places: tuple[Path, ...]) -> bool:
    """Have Linux's Landlock refuse every change outside `places`, if it can."""
    if sys.platform != "linux":
        return False
    create, add, restrict = 444, 445, 446
    with contextlib.suppress(OSError):
        version = _call("syscall", create, None, 0, 1)
        changes = 0x1FF2 | 0x2000 * (version > 1) | 0x4000 * (version > 2)
        rules = _call("syscall", create, struct.pack("Q", changes), 8, 0)
        for place in places:
            _call(
                "syscall", add, rules, 1, struct.pack("=Qi", changes, os.open(place, os.O_PATH)), 0
            )
        _call("prctl", 38, 1, 0, 0, 0)  # No new privileges, without which it is refused.
        _call("syscall", restrict, rules, 0)
        return True
    return False
