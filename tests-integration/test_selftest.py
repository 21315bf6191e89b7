"""`ascend-platform selftest`: it passes on a sound chip, and names each planted fault."""

import getpass
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ascend_sim

pytestmark = [pytest.mark.simulator_only, pytest.mark.timeout(1500)]

ROOT, PROGRAMS = Path(__file__).parents[1], Path(sys.executable).parent
_CALL = re.compile(r"""(?:\bnpu\.|torch_npu\.|_entry_point\(")(_?npu_[a-z0-9_]+)""")
# They compute nothing, or run only inside Graph Engine, which has an end-to-end check.
_NOT_PLANTED = re.compile("format_cast|get_max_workspace|_functional|npu_streams")
OPERATORS = {
    name
    for file in ROOT.glob("packages/*/src/*/**/*.py")
    if not {"ascend_sim", "selftest"} & {*file.relative_to(ROOT).parts}
    for name in _CALL.findall(file.read_text("utf-8"))
    if not _NOT_PLANTED.search(name)
}
ON_TWO_RANKS = {name for name in OPERATORS if re.search("_mm_|_distribute_", name)}


def selftest(folder, *arguments, simulator=(), env=()):
    command = [PROGRAMS / "ascend-sim", *simulator, PROGRAMS / "ascend-platform", "selftest"]
    env = os.environ | dict(env)
    return subprocess.run(
        [*command, *arguments], cwd=folder, env=env, capture_output=True, text=True, check=False
    )


def statuses(folder):
    report = json.loads((folder / "ascend-selftest.json").read_text())
    assert report["finished"]
    return {check["name"]: check["status"] for check in report["checks"]}


def only(*texts):
    return [f"--only={text}" for text in texts]


def test_a_sound_chip_passes_and_nothing_of_the_users_is_touched_or_told(tmp_path):
    theirs = tmp_path / "home of Ann"
    caches = {"ASCEND_STACK_CACHE": str(theirs / "stack"), "VLLM_CACHE_ROOT": str(theirs / "vllm")}
    caches |= {"HF_HOME": str(theirs / "no models")}
    done = selftest(tmp_path, simulator=["--devices=2"], env=caches)
    assert done.returncode == 0, done.stdout + done.stderr
    found = statuses(tmp_path)
    assert f"{len(found)}/{len(found)}" in done.stderr  # the progress bar's end
    others = [name for name, status in found.items() if status != "passed"]
    assert len(found) > 150 and all(re.search("_npu_reshape|Qwen3-MoE", name) for name in others)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["ascend-selftest.json"]
    report = (tmp_path / "ascend-selftest.json").read_text()
    assert "Ascend910B" in report
    for private in (tmp_path.name, "Ann", socket.gethostname(), getpass.getuser()):
        assert not re.search(rf"\b{re.escape(private)}\b", report), private
    # The manual's table of assumptions names checks that exist.
    rows = (ROOT / "docs/simulator-operators.md").read_text().partition("| Check |")[2]
    named = re.findall(r"`([^`|]+)`(?=(?:, `[^`|]+`)? \|$)", rows, flags=re.M)
    assert len(named) > 12 and all(any(text in name for name in found) for text in named)


def test_planted_faults_fail_it_by_name(tmp_path):
    wrong = ["npu_add_rms_norm", "attend_pages", *ON_TWO_RANKS]
    faults = [f"--fault=wrong:{name}" for name in wrong] + ["--fault=fail:npu_gelu"]
    texts = "NPU_ADD_RMS_NORM", "npu_gelu", "_pages", "merge_splits", "_mm_", "dispatch", "Qwen3,"
    done = selftest(tmp_path, *only(*texts), simulator=["--devices=2", *faults])
    assert done.returncode == 1, done.stdout + done.stderr
    failed = {name for name, status in statuses(tmp_path).items() if status == "failed"}
    assert failed == {
        *("npu_add_rms_norm", "npu_gelu", "Triton kernel attend_pages", "a tiny Qwen3, end to end"),
        *("npu_mm_all_reduce_base", "npu_mm_reduce_scatter_base"),
        "npu_moe_distribute_dispatch_v2 and npu_moe_distribute_combine_v2",
    }
    assert all(f"FAILED {name}: " in done.stdout for name in failed)


def test_an_error_between_ranks_fails_only_its_own_check(tmp_path):
    simulator = ["--devices=2", "--fault=fail:npu_mm_all_reduce_base"]
    selftest(tmp_path, *only("HCCL's", "mm_all_reduce"), simulator=simulator)
    expected = {"HCCL's collectives": "passed", "npu_mm_all_reduce_base": "failed"}
    assert statuses(tmp_path) == expected


def test_a_refuted_assumption_that_only_the_simulator_makes_is_no_failure(tmp_path):
    done = selftest(tmp_path, *only("127 over"), simulator=["--fault=wrong:npu_swiglu_quant"])
    assert (done.returncode, list(statuses(tmp_path).values())) == (0, ["refuted"])


def on_this_chip():
    """The faults of a sound chip, and the planted ones that a check of that name finds."""
    from ascend_platform.selftest.plan import CHECKS, fault

    def found(name):
        torch.manual_seed(0)
        try:
            return fault(name, torch.device("npu"))
        except RuntimeError as error:
            return str(error)

    torch.npu.set_compile_mode(jit_compile=True)  # as on a 300I Duo, and unlike in an engine
    names = [name for name, check in CHECKS.items() if not check.skip and "end to end" not in name]
    faults, caught = {name: each for name in names if (each := found(name))}, set()
    assert torch.npu.is_jit_compile_false()
    kernels = {name.split()[-1] for name in names if name.startswith("Triton kernel")}
    for planted in OPERATORS | kernels:
        with ascend_sim.inject(f"wrong:{planted}"):
            vital = (name for name in names if planted in name.split() and CHECKS[name].vital)
            caught |= {planted} if any(map(found, vital)) else set()
    return faults, caught, kernels


def test_every_operator_and_kernel_that_the_stack_calls_is_checked():
    caught = set()
    for chip in ("a3", "a5", "duo"):
        faults, here, kernels = ascend_sim.run(on_this_chip, chip=chip)
        assert not faults and kernels <= here, chip
        caught |= here
    assert len(OPERATORS) > 35 and caught >= OPERATORS - ON_TWO_RANKS
    sources = "".join(file.read_text("utf-8") for file in ROOT.glob("packages/*/src/*/**/*.py"))
    defined = re.findall(r"^@kernel\(.*?^def (\w+)", sources, flags=re.M | re.S)
    assert len(defined) > 10 and caught >= set(defined)


def test_the_300i_duo_serves_its_models(tmp_path):
    done = selftest(tmp_path, *only("end to end"), simulator=["--chip=duo"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(statuses(tmp_path).values()) == ["passed", "passed", "skipped", "skipped"]
