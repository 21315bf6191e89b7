"""The `ascend-platform` command. It must start where `import torch` would crash."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from ascend_platform.doctor import examine


def main() -> int:
    parser = argparse.ArgumentParser(prog="ascend-platform")
    commands = parser.add_subparsers(required=True)
    doctor = commands.add_parser("doctor", help="check the installation; exit 1 if it cannot serve")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.set_defaults(run=_doctor)
    selftest = commands.add_parser(
        "selftest", help="check the stack on this NPU; exit 1 on a fault"
    )
    add = selftest.add_argument
    add("--report", type=Path, default="ascend-selftest.json", help="default: %(default)s")
    add("--only", action="append", metavar="TEXT", help="run the checks with this in their name")
    add("--timeout", type=_seconds, default=600, help="for one check; default: %(default)s s")
    selftest.set_defaults(run=_selftest)
    arguments = parser.parse_args()
    return arguments.run(arguments)


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 86400):
        raise argparse.ArgumentTypeError(f"give whole seconds from 1 to 86400, not {text!r}")
    return int(text)


def _selftest(arguments: argparse.Namespace) -> int:
    from ascend_platform.selftest.command import selftest

    return selftest(arguments.report, arguments.only or [], arguments.timeout)


def _doctor(arguments: argparse.Namespace) -> int:
    findings = examine()
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        print(*findings, sep="\n")
    return int(any(finding.status == "error" for finding in findings))
