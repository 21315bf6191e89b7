"""The usage examples in the installed torch_npu's docstrings, for the operators covered."""

import ast
import contextlib
import io
import re
import tempfile
import textwrap

import numpy
import pytest
import torch
import torch_npu

import ascend_sim
from ascend_sim.operators import OPERATORS

pytestmark = pytest.mark.simulator_only

# By a pattern in their code: examples that need another kind of run.
LEFT_OUT = {
    "compiled by Graph Engine": r"torchair|torch\.compile",
    "several processes": r"init_process_group",
    "needs expecttest": r"torch_npu\.testing",
    "gigabytes of input": r"24, 9216, 2560|E=16, M=512, K=7168",
}
REFUSED = {
    # Faults of the examples themselves.
    "npu_add_rms_norm_dynamic_quant 1": "name 'x1_n' is not defined",
    "npu_mla_prolog_v3_functional 1": "name 'quant_scale_repo_mode' is not defined",
    "npu_scatter_pa_kv_cache 1": "name 'key_npu' is not defined",  # After a syntax error.
    "npu_rotary_mul 2": "rotate is on cpu",
    "npu_rotary_mul 3": "rotate is on cpu",
    # Forms that the simulator does not model.
    "npu_grouped_matmul 1": "lists of several tensors",
    "npu_transpose_batchmatmul 1": "`scale`: the simulator does not model",
    "npu_weight_quant_batchmatmul 1": "`quant_scale`: the simulator does not model",
    "npu_weight_quant_batchmatmul 3": "does not model packed scales",
}


def runnable(text):
    """Drop the headings and printed results that stand among the statements."""
    if ">>>" in text:
        lines = re.findall(r"^\s*(?:>>>|\.\.\.) ?(.*)", re.sub(r"(?m)^\s*\.\.\.,$", "", text), re.M)
    else:
        lines = text.splitlines()
        margin = next((len(x) - len(x.lstrip()) for x in lines if "import " in x), 0)
        lines = [line.removeprefix(" " * margin) for line in lines]
    while True:
        try:
            tree = ast.parse("\n".join(lines))
            break
        except SyntaxError as error:
            del lines[min(error.lineno, len(lines)) - 1]
    prose = r"tensor\(|\(tensor|[^\x00-\x7f]|\w+$"
    kept = [ast.unparse(statement) for statement in tree.body]
    return "\n".join(statement for statement in kept if not re.match(prose, statement))


def examples():
    for name in sorted(name.partition("::")[2] for name in OPERATORS if name.startswith("npu::")):
        text = getattr(getattr(torch_npu, name, None), "__doc__", None) or ""
        _, *sections = re.split(r"(?m)^.{0,6}示例.{0,4}$", text)
        # Each example starts with its own block of imports.
        line = r"[ >]*(?:import|from) .*\n\s*?"
        start = rf"(?m)(^(?:{line})*?[ >]*import torch *\n\s*?(?:{line})*)"
        pieces = [re.split(start, textwrap.dedent(section)) for section in sections]
        texts = [text for p in pieces for text in (p[0], *map(str.__add__, p[1::2], p[2::2]))]
        codes = [code for code in map(runnable, texts) if f"{name}(" in code]
        yield from ((f"{name} {number}", code) for number, code in enumerate(codes, 1))


def execute(code):
    torch.manual_seed(0)
    numpy.random.seed(0)
    names = {"__name__": "__main__", "torch": torch, "torch_npu": torch_npu, "np": numpy}
    with ascend_sim.count() as counts:
        exec(code, names)
        torch.npu.synchronize()
    assert counts.launches or counts.copies, "it ran nothing"


def run_examples():
    outcomes = {}
    for name, code in examples():
        outcomes[name] = next((why for why, sign in LEFT_OUT.items() if re.search(sign, code)), "")
        if outcomes[name]:
            continue
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            try:
                execute(code)
                outcomes[name] = "passed"
            except Exception as error:
                outcomes[name] = f"{type(error).__name__}: {error}"
    return outcomes


def test_examples_run_unchanged():
    outcomes = ascend_sim.run(run_examples)  # They change torch_npu's global options.
    failed = {name: seen for name, seen in outcomes.items() if seen not in ("passed", *LEFT_OUT)}
    assert failed.keys() == REFUSED.keys(), failed
    assert all(REFUSED[name] in seen for name, seen in failed.items()), failed
    assert list(outcomes.values()).count("passed") >= 30
