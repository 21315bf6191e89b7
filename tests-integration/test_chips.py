"""The tests that docs/support.md names, again on each simulated chip other than the A2."""

import subprocess
import sys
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


@pytest.mark.simulator_only
@pytest.mark.parametrize("chip", ["a3", "a5", "duo"])
def test_on(chip, tmp_path):
    tests = EVERY_CHIP if chip == "a5" else [*EVERY_CHIP, QUANTISED]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n0", f"--basetemp={tmp_path}", *tests],
        cwd=Path(__file__).parent,
        env=ascend_sim.environment(chip=chip),
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 0, child.stdout[-8000:]
    assert "skipped" not in child.stdout.splitlines()[-1]
