import os

import pytest

from runner.backends import host


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "cores"), [("max 100000", 16), ("250000 100000", 3), ("9000000 100000", 16)]
)
def test_threads_default_to_the_affinity_mask_within_the_quota(cgroup, quota, cores):
    (cgroup / "cpu.max").write_text(quota)
    assert host.thread_count(None) == cores


def test_the_older_cgroup_quota_counts_too(cgroup):
    (cgroup / "cpu").mkdir()
    (cgroup / "cpu/cpu.cfs_period_us").write_text("100000\n")
    for quota, cores in [("-1\n", 16), ("50000\n", 1)]:
        (cgroup / "cpu/cpu.cfs_quota_us").write_text(quota)
        assert host.usable_cores() == cores


def test_a_container_limits_memory(cgroup):
    (cgroup / "memory.max").write_text("123456\n")
    assert host.usable_memory() == 123456
