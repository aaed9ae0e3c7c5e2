"""Containers' and SLURM's limits on memory."""

import pytest

from dpaudit import AuditError
from dpaudit.core import memory
from dpaudit.execution import processes

GIB = 1 << 30


@pytest.mark.parametrize(
    ("group", "limits", "environment"),
    [
        ("0::/", {"memory.max": GIB}, {}),
        (
            "0::/slurm/job/step",
            {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": GIB},
            {},
        ),
        ("5:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": GIB}, {}),
        ("5:memory:/docker/unseen", {"memory/memory.limit_in_bytes": GIB}, {}),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "1024"}),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}),
        ("0::/", {"memory.max": GIB}, {"SLURM_MEM_PER_NODE": "0"}),
    ],
)
def test_a_limit_bounds_the_models_and_the_workers(
    group, limits, environment, tmp_path, monkeypatch
):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert memory.capacity() == GIB and processes.fitting(64) <= 2
    with pytest.raises(AuditError, match=r"has 1\.0 GiB"):
        memory.require(GIB, "models", "they")
