import shutil
from pathlib import Path

import pytest
from packaging.version import Version
from release import workspace

ROOT = Path(__file__).parents[2]


@pytest.fixture
def root(tmp_path):
    """The workspace's manifests and changelogs, with unreleased notes for ascend-core."""
    for pattern in ("pyproject.toml", "packages/*/pyproject.toml", "packages/*/CHANGELOG.md"):
        for file in ROOT.glob(pattern):
            copy = tmp_path / file.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    # As an editor on Windows saves it.
    notes = f"# Changelog\n\n## Unreleased\n\n- New.\n\n## {version(tmp_path)}\n\n- Old.\n"
    (tmp_path / "packages/ascend-core/CHANGELOG.md").write_text(notes, "utf-8-sig", newline="\r\n")
    return tmp_path


def version(root):
    return workspace.read(root)["ascend-core"].version


def contents(root):
    return {file: file.read_bytes() for file in root.rglob("*.*")}


def test_the_workspace_agrees_with_itself():
    assert list(workspace.disagreements(ROOT)) == []


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("ascend-core/CHANGELOG.md", "- Old.", "", "ascend-core is at"),
        ("ascend-sim/pyproject.toml", '\nversion = "', '\nversion = "9', "ascend-sim is at 9"),
        ("ascend-compiler/pyproject.toml", "ascend-core>=", "ascend-core>=9", "compiler needs"),
        ("ascend-compiler/pyproject.toml", "ascend-core>=", "ascend-core!=9,>=", "take a range"),
        ("ascend-stack/pyproject.toml", "ascend-core==", "ascend-core>=", "have ascend-core=="),
        ("ascend-stack/pyproject.toml", '"ascend-compiler', '# "', "no ascend-compiler"),
        ("ascend-stack/pyproject.toml", "vllm==", "vllm==1", "should have vllm=="),
    ],
)
def test_each_disagreement_is_named(root, file, old, new, message):
    path = root / "packages" / file
    path.write_text(path.read_text().replace(old, new))
    assert message in "\n".join(workspace.disagreements(root))


def test_a_patch_release_moves_only_the_stacks_pin(root):
    old = version(root)
    new = Version(f"{old.major}.{old.minor}.{old.micro + 1}")
    assert workspace.bump(root, "ascend-core", new) == ["ascend-stack"]
    packages = workspace.read(root)
    assert packages["ascend-core"].notes() == {str(new): "- New.", str(old): "- Old."}
    assert f"Needs ascend-core {new}" in packages["ascend-stack"].notes()["Unreleased"]
    assert workspace.tagged(packages, f"ascend-core-v{new}").name == "ascend-core"
    assert list(workspace.disagreements(root)) == []


def test_a_breaking_release_moves_the_siblings_ranges(root):
    assert "ascend-compiler" in workspace.bump(root, "ascend-core", Version("7.0.0"))
    assert (
        '"ascend-core>=7.0.0,<8"' in (root / "packages/ascend-compiler/pyproject.toml").read_text()
    )
    workspace.bump(root, "ascend-compiler", Version("3.0.0"))
    assert list(workspace.disagreements(root)) == []


@pytest.mark.parametrize(
    ("name", "wanted", "message"),
    [("ascend-core", "0.0.1", "later version"), ("core", "9", "no package 'core'")],
)
def test_a_refused_bump_changes_nothing(root, name, wanted, message):
    before = contents(root)
    with pytest.raises(workspace.ReleaseError, match=message):
        workspace.bump(root, name, Version(wanted))
    assert contents(root) == before


def test_a_bump_needs_notes(root):
    workspace.bump(root, "ascend-core", Version("7"))
    with pytest.raises(workspace.ReleaseError, match="describe the changes"):
        workspace.bump(root, "ascend-core", Version("8"))


@pytest.mark.parametrize(
    ("tag", "message"), [("v1.0", "not of the form"), ("ascend-core-v99", "tag says 99")]
)
def test_a_wrong_tag_is_refused(root, tag, message):
    with pytest.raises(workspace.ReleaseError, match=message):
        workspace.tagged(workspace.read(root), tag)
