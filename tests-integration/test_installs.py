"""Built wheels and a git URL, installed outside the checkout with only what each declares."""

import json
import os
import re
from importlib import metadata
from pathlib import Path

import pytest
from engines import SMOL, assert_greedy, reference
from release import rehearsal, stand_in, workspace
from servers import served

ROOT = Path(__file__).parents[1]
PACKAGES = workspace.read(ROOT)
EVERYTHING = "ascend-platform[all,sim]"
WITH_CODE = [name for name in PACKAGES if name != workspace.STACK]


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


def test_the_torchair_example_gives_the_tokens_of_transformers(built, tmp_path):
    from transformers import AutoTokenizer

    wanted = rehearsal.with_its_host(PACKAGES["ascend-torchair-models"], PACKAGES)
    programs = rehearsal.install(ROOT, built, wanted, tmp_path)
    output = rehearsal.run_example(wanted[0], programs)
    assert any((tmp_path / ".torchair_cache").iterdir())

    # Among the lines of vLLM's log: the default number of tokens, of one letter each.
    (text,) = re.findall(r"^[A-Za-z .]{16}$", output, flags=re.M)
    encode = AutoTokenizer.from_pretrained(tmp_path / stand_in.NAME).encode
    judge = reference(tmp_path / stand_in.NAME)
    assert_greedy(judge, [encode("The capital of France is")], [encode(text)])


def test_the_stacks_pins_install_together(built, tmp_path):
    programs = rehearsal.install(ROOT, built, [PACKAGES["ascend-stack"]], tmp_path)
    assert installed(programs, "ascend_compiler")
    assert "vllm==0.36.0" in rehearsal.run_example(PACKAGES["ascend-stack"], programs)


def test_the_manuals_line_puts_triton_ascend_over_triton(built, tmp_path):
    wanted = [PACKAGES["ascend-attn-select"]]
    programs = rehearsal.install(ROOT, built, wanted, tmp_path, trimmed=False)
    assert installed(programs, "triton")
    manual = (ROOT / "docs/installing.md").read_text("utf-8")
    (line,) = re.findall(r"^uv pip install --reinstall .*", manual, flags=re.M)
    options = ["--python", ".venv", "--exclude-newer", rehearsal.uv_settings(ROOT)["exclude-newer"]]
    rehearsal.run([*line.split(), *options], tmp_path)
    command = [programs / "python", "-c", "import triton; print(*triton.backends.backends)"]
    assert "ascend" in rehearsal.run(command, tmp_path, rehearsal.user_variables(tmp_path)).split()


@pytest.mark.parametrize(
    ("platform", "trimmed"),
    [
        ("x86_64-manylinux_2_31", False),
        ("aarch64-manylinux_2_34", False),
        ("x86_64-manylinux_2_31", True),
        ("aarch64-manylinux_2_31", True),
    ],
)
@pytest.mark.parametrize("python", ["3.11", "3.13"])
def test_every_pin_has_a_wheel_down_to_the_documented_glibc(tmp_path, python, platform, trimmed):
    settings = rehearsal.uv_settings(ROOT)
    wanted = [str(package.folder) for package in PACKAGES.values()]
    wanted += settings["constraint-dependencies"] if trimmed else []
    (tmp_path / "wanted.txt").write_text("\n".join(wanted))
    (tmp_path / "excludes.txt").write_text("\n".join(settings["exclude-dependencies"]))
    command = ["uv", "pip", "compile", "wanted.txt", "--no-sources", "--only-binary", ":all:"]
    command += ["--python-version", python, "--python-platform", platform, "--no-python-downloads"]
    command += ["--exclude-newer", settings["exclude-newer"]]
    command += ["--excludes", "excludes.txt"] if trimmed else []
    resolved = rehearsal.run(command, tmp_path).splitlines()
    pins = PACKAGES[workspace.STACK].requirements()
    assert {str(pin) for pin in pins if pin.name not in PACKAGES} <= set(resolved)


def with_only_third_parties(built, folder, others, trimmed):
    """uv links these from its cache in seconds. The installer under test then needs no index."""
    packages = [PACKAGES[name] for name in WITH_CODE]
    programs = rehearsal.install(ROOT, built, packages, folder, others, trimmed)
    rehearsal.run(["uv", "pip", "uninstall", "--python", ".venv", *WITH_CODE], folder)
    assert not ours(programs)
    return programs


def ours(programs):
    folders = list(map(str, programs.parent.glob("lib/*/site-packages")))
    return {
        each.name: each for each in metadata.distributions(path=folders) if each.name in PACKAGES
    }


def answer_of_the_readme_command(programs, folder):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    vllm = [programs / "ascend-sim", programs / "vllm"]
    with served(SMOL, [], folder / "log", rehearsal.user_variables(folder), vllm) as web:
        ask = {"messages": question, "temperature": 0, "max_tokens": 20}
        reply = web.post("/v1/chat/completions", json=ask).raise_for_status().json()
    return reply["choices"][0]["message"]["content"]


def test_the_server_answers_from_wheels_that_pip_installed(built, tmp_path):
    # pip cannot exclude anything, so its users also have upstream's Triton and vLLM's CUDA kernels.
    programs = with_only_third_parties(built, tmp_path, ["pip"], trimmed=False)
    pip = [programs / "pip", "install", "--no-index", "--find-links", built, EVERYTHING]
    rehearsal.run(pip, tmp_path, {"PIP_CONFIG_FILE": os.devnull})
    installers = {name: each.read_text("INSTALLER") for name, each in ours(programs).items()}
    assert installers == dict.fromkeys(WITH_CODE, "pip\n")
    assert "Paris" in answer_of_the_readme_command(programs, tmp_path)


def repository_of_the_working_tree(folder):
    """The checkout itself may have changes that are not committed, or no history at all."""
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    rehearsal.run([*git, "init", folder], folder.parent, env)
    git += ["--git-dir", folder / ".git", "--work-tree", ROOT]
    rehearsal.run([*git, "add", "pyproject.toml", "packages"], ROOT, env)
    rehearsal.run([*git, "commit", "--message", "The working tree"], ROOT, env)
    return folder.as_uri()


def test_the_server_answers_from_a_git_url_that_uv_installed(built, tmp_path):
    programs = with_only_third_parties(
        built, tmp_path, ["hatchling", "triton-ascend"], trimmed=True
    )
    url = repository_of_the_working_tree(tmp_path / "repository")
    uv = ["uv", "pip", "install", "--python", ".venv", "--excludes", "excludes.txt"]
    uv += ["--no-index", "--no-build-isolation", "--no-cache"]
    rehearsal.run(
        [*uv, f"{EVERYTHING} @ git+{url}#subdirectory=packages/ascend-platform"], tmp_path
    )
    origins = {
        name: json.loads(each.read_text("direct_url.json"))["url"]
        for name, each in ours(programs).items()
    }
    assert origins == dict.fromkeys(WITH_CODE, url)
    assert "Paris" in answer_of_the_readme_command(programs, tmp_path)
