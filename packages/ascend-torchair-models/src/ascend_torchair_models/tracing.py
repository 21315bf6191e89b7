"""From a function of named tensors to one Graph Engine graph.

Nothing runs, and Dynamo is not involved: there are no guards, and no graph can break.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ascend_compiler.tracing import pretending
from ascend_torchair_models.collectives import CONVERTIBLE
from ascend_torchair_models.config import Options
from ascend_torchair_models.vendor import torchair

Tensors = dict[str, Tensor]


def convert(
    function: Callable[[Tensors], Tensors], inputs: Tensors, options: Options, workshop: str | None
) -> tuple[str, list[str]]:
    """TorchAir's code for `function`, which gives the new values of inputs, and what it reads."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    with torch.inference_mode(False), torch.no_grad(), pretending(mode):
        fakes = {name: _stand_in(tensor) for name, tensor in inputs.items()}
        module, used = _trace(function, fakes)
        compiled = torchair.get_compiler(_config(options))(module, [fakes[name] for name in used])
    return compiled.get_code({"ge.graph_compiler_cache_dir": workshop} if workshop else {}), used


def _stand_in(tensor: Tensor) -> Tensor:
    like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    fake = torch.empty_strided(tensor.shape, tensor.stride(), **like)
    # What `mark_static_address` sets. Graph Engine may then bind the input once for all runs.
    vars(fake)["_dynamo_static_input_type"] = "guarded"
    return fake


def _trace(
    function: Callable[[Tensors], Tensors], fakes: Tensors
) -> tuple[fx.GraphModule, list[str]]:
    written: list[str] = []

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        results = function(dict(zip(fakes, tensors, strict=True)))
        written.extend(results)
        return tuple(results.values())

    # vLLM wraps a few small functions in torch.compile.
    with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        module = make_fx(flat, CONVERTIBLE)(*fakes.values())
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    if any(schema and schema.is_mutable for schema in schemas):
        module = make_fx(torch.func.functionalize(module))(*fakes.values())

    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        if not getattr(module, str(node.target)).is_cpu:  # It would be stored, and go stale.
            raise RuntimeError(
                f"{next(iter(node.users)).target} reads a tensor that no layer holds, so this "
                "model cannot be a Graph Engine graph. Remove torchair_graph_config."
            )
    graph.set_codegen(fx.CodeGen())
    inputs = dict(zip(fakes, graph.find_nodes(op="placeholder"), strict=True))
    output = graph.output_node()
    with graph.inserting_before(output):
        for name, value in zip(written, output.args[0], strict=True):  # type: ignore[arg-type]
            copy = graph.call_function(torch.ops.aten.copy_.default, (inputs[name], value))
            copy.meta["val"] = fakes[name]
    output.args = ((),)
    graph.eliminate_dead_code()
    for name in [name for name, node in inputs.items() if not node.users]:
        graph.erase_node(inputs.pop(name))
    module.recompile()
    return module, list(inputs)


def _config(options: Options) -> Any:
    config = torchair.CompilerConfig()
    config.mode = "max-autotune"
    # Attention plans its work on the device, where its lengths are.
    config.experimental_config.tiling_schedule_optimize = True
    config.experimental_config.frozen_parameter = options.enable_frozen_parameter
    config.experimental_config.enable_view_optimize = options.enable_view_optimize
    return config
