import ctypes
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from runner.backends import host


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "cores"), [("max 100000", 16), ("250000 100000", 3), ("9000000 100000", 16)]
)
def test_threads_default_to_the_affinity_mask_within_the_quota(cgroup, quota, cores):
    (cgroup / "cpu.max").write_text(quota)
    assert host.thread_count(None) == cores


def test_a_cgroup_v1_quota_limits_the_cores(cgroup):
    (cgroup / "cpu").mkdir()
    (cgroup / "cpu/cpu.cfs_period_us").write_text("100000\n")
    for quota, cores in [("-1\n", 16), ("50000\n", 1)]:
        (cgroup / "cpu/cpu.cfs_quota_us").write_text(quota)
        assert host.usable_cores() == cores


def test_a_container_limits_memory(cgroup):
    (cgroup / "memory.max").write_text("123456\n")
    assert host.usable_memory() == 123456


@pytest.mark.parametrize(("settings", "cores"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 16)])
def test_a_mac_uses_its_performance_cores_if_it_lists_them(cgroup, monkeypatch, settings, cores):
    def sysctlbyname(name, value, *_):
        if name not in settings:
            return -1
        ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0] = settings[name]
        return 0

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert host.thread_count(None) == cores


@pytest.mark.parametrize(
    ("platform", "threads", "variable"),
    [("darwin", 3, "3"), ("darwin", None, None), ("linux", 3, None)],
)
def test_an_explicit_thread_count_reaches_apples_blas(monkeypatch, platform, threads, variable):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(os, "environ", {})
    host.limit_apple_blas(threads)
    assert os.environ.get("VECLIB_MAXIMUM_THREADS") == variable


@pytest.mark.filterwarnings("error")
def test_a_numpy_product_gives_no_floating_point_warning():
    large = np.full((2, 2), 1e30, np.float32)
    with host.blas_threads(1):
        assert np.isinf(large @ large).all()
