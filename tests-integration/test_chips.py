"""The tests that docs/support.md names, again on each simulated chip other than the A2."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import ascend_sim

EVERY_CHIP = [
    "test_lora.py",
    "test_sleep.py",
    "test_requests.py",
    "test_launch_commands.py::test_the_300i_duo_command[None]",
    "test_families.py::test_family[mixed-windows]",
    "test_families.py::test_family[alibi-odd-head]",
    "test_encoders.py::test_embeddings",
    "test_encoders.py::test_a_decoder_embeds_and_reranks_with_tiled_weights",
    "test_encoders.py::test_images[qwen2_5_vl]",
]
QUANTISED = "test_launch_commands.py::test_the_300i_duo_command[W8A8]"
TESTS = {"a3": [*EVERY_CHIP, QUANTISED], "a5": EVERY_CHIP, "duo": [*EVERY_CHIP, QUANTISED]}


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    @cache
    def run(chip):
        options = ["-q", "-n0", "-rp", f"--basetemp={tmp_path_factory.mktemp(chip)}"]
        return subprocess.run(
            [sys.executable, "-m", "pytest", *options, *TESTS[chip]],
            cwd=Path(__file__).parent,
            env=ascend_sim.environment(chip=chip),
            capture_output=True,
            text=True,
            check=False,
        )

    return run


# A case for each name also starts this long file early: xdist takes those with most cases first.
@pytest.mark.simulator_only
@pytest.mark.parametrize(("chip", "name"), [(chip, name) for chip in TESTS for name in TESTS[chip]])
def test_on(run_on, chip, name):
    child = run_on(chip)
    assert child.returncode == 0, child.stdout[-8000:]
    assert re.search(rf"^PASSED \S*{re.escape(name)}", child.stdout, flags=re.M), "it was skipped"
