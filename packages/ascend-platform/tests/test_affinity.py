"""Binding to the CPUs near an NPU, against a stand-in for the driver's management library."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ascend_platform import affinity

ALLOWED = os.sched_getaffinity(0)
NEAR = max(ALLOWED)
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="binding to the only CPU shows nothing")


class Driver:
    """Cards of two chips. Only the second chip of the second card, device 3, knows its CPUs."""

    cpus = f"{NEAR}-{NEAR}"

    def dcmi_init(self):
        return 0

    def dcmi_get_card_id_device_id_from_logicid(self, card, chip, device):
        card._obj.value, chip._obj.value = divmod(device, 2)
        return 0

    def dcmi_get_affinity_cpu_info_by_device_id(self, card, chip, text, length):
        text.value = self.cpus.encode()
        return 0 if (card.value, chip.value) == (1, 1) else -8255


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.delenv("CPU_AFFINITY_CONF", raising=False)
    monkeypatch.setattr(affinity.ctypes, "CDLL", lambda name: Driver())
    monkeypatch.setattr(affinity.logger, "info", lambda text, *args: lines.append(text % args))
    return lines


def bound(device=3, numa_bind=False, **settings):
    """The CPUs of this thread, and of one that was there before."""
    parallel = SimpleNamespace(numa_bind=numa_bind)
    config = SimpleNamespace(additional_config=settings, parallel_config=parallel)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(threading.get_native_id).result()
        with affinity.near_npu(config, device):
            assert os.sched_getaffinity(other) == os.sched_getaffinity(0)
            return os.sched_getaffinity(0)


def test_every_thread_is_bound_until_shutdown(said):
    assert bound() == {NEAR}
    assert os.sched_getaffinity(0) == ALLOWED
    assert f"Binding to CPUs {Driver.cpus}, near NPU 3" in said[0]


def test_it_can_be_turned_off(said):
    assert bound(enable_cpu_binding=False) == ALLOWED


def test_the_users_own_binding_wins(said, monkeypatch):
    assert bound(numa_bind=True) == ALLOWED
    os.sched_setaffinity(0, ALLOWED - {NEAR})
    try:
        assert bound() == ALLOWED - {NEAR}
    finally:
        os.sched_setaffinity(0, ALLOWED)
    monkeypatch.setenv("CPU_AFFINITY_CONF", "2")
    assert bound() == ALLOWED
    for line, reason in zip(said, ["--numa-bind", "may not use", "CPU_AFFINITY_CONF"], strict=True):
        assert reason in line


def test_a_driver_with_no_answer_leaves_the_worker_free(said, monkeypatch):
    assert bound(device=2) == ALLOWED
    monkeypatch.delattr(Driver, "dcmi_init")
    assert bound() == ALLOWED
    assert [line.endswith("does not say which those are.") for line in said] == [True, True]
