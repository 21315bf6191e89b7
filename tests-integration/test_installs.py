"""Built wheels, installed outside the checkout with only what each declares."""

from pathlib import Path

import pytest
from release import rehearsal, workspace

ROOT = Path(__file__).parents[1]
PACKAGES = workspace.read(ROOT)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    rehearsal.build(ROOT, folder)
    return folder


def installed(programs, name):
    return any(programs.parent.glob(f"lib/*/site-packages/{name}-*.dist-info"))


def test_each_package_has_something_to_publish(built):
    for name, package in PACKAGES.items():
        kinds = [file.suffix for file in rehearsal.uploads(package, built)]
        assert kinds == ([".gz"] if name == "ascend-sim" else [".whl", ".gz"])


@pytest.mark.parametrize(
    "name",
    ["ascend-core", "ascend-uva-buffer", "ascend-attn-select", "ascend-compiler", "ascend-sim"],
)
def test_the_readme_example_runs_without_vllm(built, tmp_path, name):
    wanted = rehearsal.with_its_host(PACKAGES[name], PACKAGES)
    programs = rehearsal.install(ROOT, built, wanted, tmp_path)
    assert not installed(programs, "vllm")
    assert installed(programs, "torch_npu") == (name in ("ascend-compiler", "ascend-sim"))
    assert rehearsal.run_example(PACKAGES[name], programs)


def test_the_platform_serves_from_its_wheel_with_no_compiler_and_no_triton(built, tmp_path):
    wanted = rehearsal.with_its_host(PACKAGES["ascend-platform"], PACKAGES)
    programs = rehearsal.install(ROOT, built, wanted, tmp_path)
    assert not any(installed(programs, name) for name in ("ascend_compiler", "triton*"))
    assert "Paris" in rehearsal.run_example(wanted[0], programs)


def test_the_stacks_pins_install_together(built, tmp_path):
    programs = rehearsal.install(ROOT, built, [PACKAGES["ascend-stack"]], tmp_path)
    assert installed(programs, "ascend_compiler")
    assert "vllm==0.36.0" in rehearsal.run_example(PACKAGES["ascend-stack"], programs)
