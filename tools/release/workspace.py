"""The packages' versions, changelogs and pins on each other: reading, checking and raising them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from packaging.version import Version

STACK = "ascend-stack"
_UNRELEASED = "Unreleased"


class ReleaseError(Exception):
    pass


@dataclass(frozen=True)
class Package:
    folder: Path
    manifest: Any  # its pyproject.toml, with comments and layout

    @property
    def name(self) -> str:
        return self.manifest["project"]["name"]

    @property
    def version(self) -> Version:
        return Version(self.manifest["project"]["version"])

    @property
    def changelog(self) -> Path:
        return self.folder / "CHANGELOG.md"

    def notes(self) -> dict[str, str]:
        """The changelog's sections by heading, newest first."""
        parts = re.split(r"^## +(\S+).*$", self.changelog.read_text("utf-8-sig"), flags=re.M)
        return dict(zip(parts[1::2], map(str.strip, parts[2::2]), strict=True))

    def requirement_lists(self) -> list[list[str]]:
        project = self.manifest["project"]
        return [project["dependencies"], *project.get("optional-dependencies", {}).values()]

    def requirements(self) -> list[Requirement]:
        return [Requirement(line) for lines in self.requirement_lists() for line in lines]


def read(root: Path) -> dict[str, Package]:
    packages = [
        Package(path.parent, tomlkit.parse(path.read_text("utf-8-sig")))
        for path in sorted(root.glob("packages/*/pyproject.toml"))
    ]
    return {package.name: package for package in packages}


def tested_versions(root: Path) -> list[str]:
    """The exact third-party versions that the workspace's tests run against."""
    manifest: Any = tomlkit.parse((root / "pyproject.toml").read_text("utf-8-sig"))
    return list(manifest["tool"]["uv"]["constraint-dependencies"])


def named(packages: dict[str, Package], name: str) -> Package:
    if name not in packages:
        raise ReleaseError(f"There is no package {name!r}. Choose from {', '.join(packages)}.")
    return packages[name]


def tagged(packages: dict[str, Package], tag: str) -> Package:
    name, _, version = tag.rpartition("-v")
    if not name:
        raise ReleaseError(f"The tag {tag!r} is not of the form <distribution>-v<version>.")
    package = named(packages, name)
    if version != str(package.version):
        raise ReleaseError(f"The tag says {version}, but {name} is at {package.version}.")
    return package


def disagreements(root: Path) -> Iterator[str]:
    packages = read(root)
    for package in packages.values():
        released = {key: text for key, text in package.notes().items() if key != _UNRELEASED}
        newest, text = next(iter(released.items()), ("nothing", ""))
        if newest != str(package.version) or not text:
            yield f"{package.name} is at {package.version}, with no notes newer than {newest}"
        for wanted in package.requirements():
            if (sibling := packages.get(wanted.name)) is None or package.name == STACK:
                continue
            if not wanted.specifier.contains(sibling.version, prereleases=True):
                yield f"{package.name} needs {wanted}, but that is at {sibling.version}"
            elif {clause.operator for clause in wanted.specifier} != {">=", "<"}:
                yield f"{package.name} needs {wanted}; siblings take a range of the form >=a,<b"

    pins = {wanted.name: str(wanted) for wanted in packages[STACK].requirements()}
    exact = {name: f"{name}=={other.version}" for name, other in packages.items() if name != STACK}
    tested = {Requirement(line).name: line for line in tested_versions(root)}
    exact |= {
        name: tested.get(name, "a version that the tests fix") for name in pins.keys() - exact
    }
    for name, pin in exact.items():
        if pins.get(name) != pin:
            yield f"{STACK} has {pins.get(name, f'no {name}')}, but should have {pin}"


def bump(root: Path, name: str, version: Version) -> list[str]:
    """Give a package's unreleased notes their version. Returns the others that had to change."""
    packages = read(root)
    package = named(packages, name)
    if version <= package.version:
        raise ReleaseError(f"{name} is already at {package.version}; choose a later version.")
    if not package.notes().get(_UNRELEASED):
        raise ReleaseError(
            f"First describe the changes under '## Unreleased' in {package.changelog}."
        )

    limit = f"{version.major + 1}" if version.major else f"0.{version.minor + 1}"
    followers = {}
    for other in packages.values():
        for lines in other.requirement_lists():
            for place, wanted in enumerate(map(Requirement, lines)):
                if wanted.name == name and not wanted.specifier.contains(version, prereleases=True):
                    pin = f"=={version}" if other.name == STACK else f">={version},<{limit}"
                    lines[place] = name + pin
                    followers[other.name] = other

    package.manifest["project"]["version"] = str(version)
    _edit_heading(package, f"## {version}")
    for other in followers.values():
        _edit_heading(other, f"## {_UNRELEASED}\n\n- Needs {name} {version}.")
    for changed in (package, *followers.values()):
        (changed.folder / "pyproject.toml").write_text(tomlkit.dumps(changed.manifest), "utf-8")
    return list(followers)


def _edit_heading(package: Package, text: str) -> None:
    """Put `text` in place of the changelog's Unreleased heading, or where that would be."""
    old = package.changelog.read_text("utf-8-sig")
    new = re.sub(rf"^## +{_UNRELEASED}\b.*\n+|^(?=## )", text + "\n\n", old, count=1, flags=re.M)
    package.changelog.write_text(new, "utf-8")
