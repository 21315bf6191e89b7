"""The `ascend-platform` command. It must start where `import torch` would crash."""

import argparse
import json
from dataclasses import asdict

from ascend_platform.doctor import examine


def main() -> int:
    parser = argparse.ArgumentParser(prog="ascend-platform")
    commands = parser.add_subparsers(required=True)
    doctor = commands.add_parser("doctor", help="check the installation; exit 1 if it cannot serve")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.set_defaults(run=_doctor)
    arguments = parser.parse_args()
    return arguments.run(arguments)


def _doctor(arguments: argparse.Namespace) -> int:
    findings = examine()
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:8}{finding.topic:13}{finding.detail}")
            if finding.fix:
                print(f"{'':21}fix: {finding.fix}")
    return int(any(finding.status == "error" for finding in findings))
