"""Keeps every test on this machine, and out of the user's caches."""

import os

import pytest

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
)
# Two test processes share two cores, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _scratch_caches(tmp_path_factory):
    root = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(root / "vllm"))
        patch.setenv("ASCEND_STACK_CACHE", str(root / "ascend"))
        yield


@pytest.fixture(scope="module", autouse=True)
def _no_choices_left_over():
    """Configuring an engine sets these for its workers. The next file must not inherit them."""
    yield
    for name in ("VLLM_WORKER_MULTIPROC_METHOD", "VLLM_RELOAD_MODE"):
        os.environ.pop(name, None)
