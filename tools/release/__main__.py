"""Checks, raises and rehearses releases: `uv run --directory tools -m release --help`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from release import rehearsal, workspace

ROOT = Path(__file__).resolve().parents[2]


def check() -> None:
    if found := list(workspace.disagreements(ROOT)):
        raise workspace.ReleaseError("\n".join(found))


def bump(name: str, version: Version) -> None:
    for follower in workspace.bump(ROOT, name, version):
        print(f"{follower} now needs {name} {version}: bump and release it next.")
    print(f"Commit, then: git tag {name}-v{version}")


def prepare(tag: str) -> None:
    """All of a release but the upload."""
    packages = workspace.read(ROOT)
    package = workspace.tagged(packages, tag)
    check()
    if package.notes().get("Unreleased"):
        raise workspace.ReleaseError(f"{package.name} has unreleased notes; bump it first.")
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "built")
        rehearsal.build(ROOT, built)
        wanted = rehearsal.with_its_host(package, packages)
        programs = rehearsal.install(ROOT, built, wanted, Path(scratch, "user"))
        print(rehearsal.run_example(package, programs))
        out = ROOT / "dist" / tag
        (out / "files").mkdir(parents=True, exist_ok=True)
        for file in rehearsal.uploads(package, built):
            print("Would publish", shutil.copy(file, out / "files"))
    (out / "notes.md").write_text(package.notes()[str(package.version)] + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="release")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("check", help="fail if versions, notes and pins disagree")
    command.set_defaults(run=check)
    command = commands.add_parser("bump", help="raise one version, and the pins on it")
    command.add_argument("name")
    command.add_argument("version", type=Version)
    command.set_defaults(run=bump)
    command = commands.add_parser("prepare", help="build and try a release; upload nothing")
    command.add_argument("tag", help="<distribution>-v<version>")
    command.set_defaults(run=prepare)
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("run")(**arguments)
    except workspace.ReleaseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
