"""`ascend-platform selftest`. It imports torch only once the doctor has seen that load."""

import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from tqdm import tqdm

from ascend_platform.doctor import examine
from ascend_platform.selftest.report import Report

# Nothing is downloaded or sent, and each engine stays in the process that checks it.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
# Empty ones, so that nothing stored can hide a fault, and the user's stay as they are.
_CACHES = ("ASCEND_STACK_CACHE", "VLLM_CACHE_ROOT", "TORCHAIR_CACHE_HOME")


def selftest(path: Path, only: list[str], timeout: float) -> int:
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists():
            path.open("a", encoding="utf-8").close()
    except OSError as error:
        raise SystemExit(f"Cannot write {path}: {error.strerror}. Pass another --report.") from None
    report = Report(examine())
    if errors := [finding for finding in report.findings if finding.status == "error"]:
        print(*errors, "Nothing can be checked until that is mended.", sep="\n")
        _save(report, path)
        return 1
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in _CACHES}
        with patch.dict(os.environ, _ENVIRONMENT | caches):
            names = _chosen(only)
            try:
                _run(report, names, timeout)
            finally:
                _save(report, path)
    return int(any(result.status == "failed" for result in report.results))


def _chosen(only: list[str]) -> set[str]:
    from ascend_platform.selftest.plan import CHECKS

    def matching(text: str) -> set[str]:
        if found := {name for name in CHECKS if text.lower() in name.lower()}:
            return found
        raise SystemExit(f"No check has {text!r} in its name. They are:\n" + "\n".join(CHECKS))

    return set().union(*map(matching, only or [""]))


def _run(report: Report, names: set[str], timeout: float) -> None:
    from ascend_platform.selftest.plan import results

    tqdm.monitor_interval = 0  # Its thread could hold a lock while this process forks.
    for result in tqdm(results(names, timeout), "Checking", len(names), unit="check", miniters=1):
        report.results.append(result)
        if result.status in ("failed", "refuted"):
            tqdm.write(f"{result.status.upper()} {result.name}: {result.detail}")
    report.finished = True
    counts = Counter(result.status for result in report.results)
    print(", ".join(f"{count} {status}" for status, count in sorted(counts.items())))


def _save(report: Report, path: Path) -> None:
    path.write_text(report.to_json(), "utf-8")
    print(f"The report is in {path}. It is safe to attach to a bug.")
