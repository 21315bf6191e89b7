"""The ascend-sim command."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import ValidationError

from ascend_sim import report
from ascend_sim.settings import ANNOUNCED, CHIPS, announce, environment, from_environment


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    command, summary, trace = (options.pop(name) for name in ("command", "report", "trace"))
    command = command[command[:1] == ["--"] :]
    if not command:
        parser.error("give a command to run, such as: ascend-sim python script.py")
    # Programs beside ascend-sim come first, as if its environment were activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    program = shutil.which(command[0], path=path)
    if program is None:
        parser.exit(127, f"ascend-sim: {command[0]} is not a program on PATH\n")
    for output in filter(None, (summary, trace)):
        if output.is_dir() or not os.access(output.parent, os.W_OK):
            parser.error(f"cannot write {output}: name a file in a folder that exists")

    with tempfile.NamedTemporaryFile("r") as calls:
        try:
            variables = environment(**options, trace=calls.name if summary or trace else None)
        except ValidationError as error:
            parser.error(f"{error.errors()[0]['msg']} (given {' '.join(sys.argv[1:])})")
        except ValueError as error:
            parser.error(str(error))
        os.environ.clear()
        os.environ.update(variables)
        # ascend-attn-select would time each kernel: minutes of work that mean nothing here.
        os.environ.setdefault("ASCEND_ATTN_DECODE", "vendor")
        os.environ.pop(ANNOUNCED, None)
        announce(from_environment())
        if not (summary or trace):
            calls.close()
            os.execv(program, [program, *command[1:]])
        status = _supervise([program, *command[1:]])
        if summary:
            report.write_summary(Path(calls.name), summary)
        if trace:
            report.write_trace(Path(calls.name), trace)
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ascend-sim",
        description="Run a command, and its child processes, with simulated Ascend NPUs.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--chip", choices=CHIPS, type=str.lower, default="a2", help="default: a2")
    add("--devices", type=int, metavar="N", help="default: 1")
    add("--memory", metavar="SIZE", help="of each device; default: 4GiB")
    add("--timing", action="store_true", help="turn arithmetic off, to measure the host alone")
    add("--report", type=Path, metavar="FILE", help="write launches, copies and graphs as JSON")
    add("--trace", type=Path, metavar="FILE", help="write the same by stream, for Perfetto")
    add(
        "--graph-streams", type=int, metavar="N", help="streams that graphs may hold; default: 2048"
    )
    add(
        "--fault",
        action="append",
        dest="faults",
        metavar="FAULT",
        help="oom:N, fail:KERNEL, wrong:KERNEL or die:RANK:N; may be repeated",
    )
    add(
        "--library",
        action="append",
        dest="libraries",
        metavar="FILE",
        help="another shared library that links against CANN; may be repeated",
    )
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    return parser


def _supervise(command: list[str]) -> int:
    """Run the command and outlive it, so that a server that is stopped still gets its report."""
    with subprocess.Popen(command) as child:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, lambda number, _: child.send_signal(number))
        status = child.wait()
    return status if status >= 0 else 128 - status
