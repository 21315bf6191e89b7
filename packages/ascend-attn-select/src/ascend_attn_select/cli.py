"""The `ascend-attn-select` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from ascend_attn_select.conformance import check_kernel
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.reports import explain, show
from ascend_attn_select.selector import configure, kernels_for, selector
from ascend_attn_select.shapes import SHAPE_HELP, parse_shape, read_shapes, run_shape
from ascend_attn_select.table import Machines, TableError, merge, read_table, update_table
from ascend_core import is_passing


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    try:
        for module in getattr(args, "import"):
            import_module(module)
        configure(table=args.table, mode="runtime")
        selector().kernel = ""  # a pin in the environment would leave nothing to tune
        return args.command(args)
    except Exception as error:
        if not (
            isinstance(error, ParametersInvalid | TableError | ImportError) or is_passing(error)
        ):
            raise
        print(f"ascend-attn-select: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-attn-select", description="Picks, checks and remembers attention kernels."
    )
    commands = parser.add_subparsers(required=True)
    for command, text in (
        (_tune, "check and time shapes ahead of time, and store the winners"),
        (_explain, "each candidate for a shape with its time, or why it was rejected"),
        (_show, "list a table"),
        (_merge, "add other tables to this one; on a conflict the earlier entry stays"),
        (_check, "run the conformance suite on every kernel of this device"),
    ):
        takes_shapes = command in (_tune, _explain)
        sub = commands.add_parser(
            command.__name__[1:],
            help=text,
            description=text,
            epilog=SHAPE_HELP if takes_shapes else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(command=command, **{"import": []})
        sub.add_argument("--table", type=Path, help="default: ASCEND_ATTN_TABLE, or the cache's")
        if takes_shapes:
            sub.add_argument("shapes", nargs="*", metavar="SHAPE")
            sub.add_argument("--file", type=Path, help="a file with one shape per line")
        if command is _merge:
            sub.add_argument("sources", nargs="+", type=Path, metavar="TABLE")
        elif command is not _show:
            sub.add_argument("--device", help="default: the NPU, else a GPU, else the CPU")
            sub.add_argument(
                "--import", action="append", metavar="MODULE", help="mindiesd, or your own kernels"
            )
    return parser


def _device(name: str | None) -> torch.device:
    if find_spec("torch_npu") and (name is None or name.startswith("npu")):
        import_module("torch_npu")
        name = name or "npu"
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ParametersInvalid(f"Cannot use the device {name}: {error}") from error


def _tune(args: argparse.Namespace, *, in_full: bool = False) -> int:
    shapes = [*map(parse_shape, args.shapes), *(read_shapes(args.file) if args.file else ())]
    if not shapes:
        raise ParametersInvalid("Give a shape or --file; --help describes them")
    device = _device(args.device)
    update_table(selector().table.path, {})  # fails now, if the results could not be kept
    for shape in shapes:
        for key, refused in run_shape(shape, device).items():
            print(explain(key, selector().table.get(device, key), refused, in_full))
    return 0


def _explain(args: argparse.Namespace) -> int:
    return _tune(args, in_full=True)


def _show(args: argparse.Namespace) -> int:
    print(show(read_table(selector().table.path)))
    return 0


def _merge(args: argparse.Namespace) -> int:
    added: Machines = {}
    for source in args.sources:
        added = merge(added, read_table(source))
    merged = update_table(selector().table.path, added)
    print(f"{selector().table.path} has {sum(map(len, merged.values()))} entries")
    return 0


def _check(args: argparse.Namespace) -> int:
    device, status = _device(args.device), 0
    for kernel in kernels_for(device):
        results = check_kernel(kernel, device) or check_kernel(kernel, device, length=2100)
        faults = [each for each in results if each.fault]
        print(f"{kernel.name}: {len(results) - len(faults)} of {len(results)} cases are right")
        for name, problem, fault in faults:
            print(f"  {name} on {problem.key}: {fault}")
            status = 1
    return status
