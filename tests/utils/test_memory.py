import subprocess
import sys

import pytest

from cuvee.errors import CuveeError
from cuvee.utils import cgroups, memory

MIB = 2**20


def test_only_an_allocation_above_available_memory_raises():
    memory.check_available_memory(32 * MIB, "Fitting", "Lower the rank.")
    with pytest.raises(CuveeError, match=r"Fitting needs about 1,048,576.0 GiB .* free\. Lower the rank\."):
        memory.check_available_memory(2**50, "Fitting", "Lower the rank.")


@pytest.mark.parametrize(
    ("line", "root", "limit", "usage", "cache", "unlimited"),
    [
        ("0::/outer/inner", "", "memory.max", "memory.current", "inactive_file", "max"),
        (
            "4:memory:/outer/inner",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
            2**62,
        ),
    ],
)
def test_limit_of_an_enclosing_cgroup_applies(tmp_path, monkeypatch, line, root, limit, usage, cache, unlimited):
    (tmp_path / "cgroup").write_text(f"3:cpu:/elsewhere\n{line}\n")
    for group, limit_bytes in {"outer": 100 * MIB, "outer/inner": unlimited}.items():
        (directory := tmp_path / root / group).mkdir(parents=True)
        (directory / limit).write_text(f"{limit_bytes}\n")
        (directory / usage).write_text(f"{70 * MIB}\n")
        (directory / "memory.stat").write_text(f"anon {50 * MIB}\n{cache} {20 * MIB}\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_ROOT_DIRECTORY", tmp_path)
    assert memory.get_available_memory() == 50 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_address_space_limit_applies():
    script = """
import psutil, resource
from cuvee.utils import memory
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20, resource.RLIM_INFINITY))
print(memory.get_available_memory())
"""
    assert 90 * MIB < int(subprocess.check_output([sys.executable, "-c", script])) <= 100 * MIB
