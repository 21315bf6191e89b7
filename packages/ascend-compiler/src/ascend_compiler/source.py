"""A graph as Python source that depends on neither its nodes' names nor the process."""

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import unset_fake_temporarily

_PLAIN = (bool, int, str, bytes, type(None), type(...))
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


@dataclass
class Source:
    """Defines `kernel`. `objects` are what has no spelling; with any, the text cannot be stored."""

    text: str
    objects: dict[str, Any] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)  # that hold the functions it calls

    def load(self) -> Callable[..., Any]:
        namespace = dict(self.objects)
        with unset_fake_temporarily():
            exec(compile(self.text, "<ascend-compiler>", "exec"), namespace)
        return namespace["kernel"]


def render(module: fx.GraphModule) -> Source:
    writer = _Writer()
    writer.function("kernel", module)
    imports = [f"import {name}" for name in sorted(writer.modules)]
    text = "\n".join(["from torch import device", *imports, *writer.definitions, ""])
    return Source(text, writer.objects, writer.modules)


class _Writer:
    def __init__(self) -> None:
        self.modules = {"torch"}
        self.definitions: list[str] = []
        self.objects: dict[str, Any] = {}
        self.names: dict[fx.Node, str] = {}

    def function(self, name: str, module: fx.GraphModule) -> str:
        parameters, lines = [], []
        for node in module.graph.nodes:
            self.names[node] = result = f"v{len(self.names)}"
            if node.op == "placeholder":
                parameters.append(result)
            elif node.op == "output":
                lines.append(f"return {self.value(node.args[0])}")
            else:
                call = self.expression(node, module)
                # Dropping each tensor after its last use lets the allocator reuse its memory.
                done = [self.names[x] for x in node.all_input_nodes if max(x.users) is node]
                line = f"{result} = {call}" if node.users else call
                lines.append(f"{line}; del {', '.join(done)}" if done else line)
        self.definitions.append("\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]))
        return name

    def expression(self, node: fx.Node, module: fx.GraphModule) -> str:
        if node.op == "get_attr":
            return self.attribute(node, operator.attrgetter(str(node.target))(module))
        args = [self.value(arg) for arg in node.args]
        args += [f"{key}={self.value(arg)}" for key, arg in node.kwargs.items()]
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        callee = module.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        return f"{self.value(callee)}({', '.join(args)})"

    def attribute(self, node: fx.Node, value: Any) -> str:
        name = f"constant{len(self.names)}"
        if isinstance(value, fx.GraphModule):
            return self.function(name, value)
        # Only `torch.tensor([...])` in the model is a true constant; any other tensor may change.
        if any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
            return self.value(value)
        with unset_fake_temporarily():
            data = self.value(value.tolist())
        self.definitions.append(
            f"{name} = torch.tensor({data}, dtype={value.dtype}, device={value.device!r})"
            f".reshape({list(value.shape)})"
        )
        return name

    def value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self.names[value]
        if type(value) in _PLAIN or isinstance(value, (*_NAMED, torch.device)):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if type(value) in (tuple, torch.Size):
            return f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            items = (f"{self.value(key)}: {self.value(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if isinstance(value, OpOverload | OpOverloadPacket):
            return f"torch.ops.{value}"
        if isinstance(value, HigherOrderOperator):
            return f"torch.ops.higher_order.{value.name()}"
        return self.importable(value) or self.kept(value)

    def importable(self, value: Any) -> str | None:
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        # What a script defines may be something else under the same name in another process.
        if module == "__main__" or getattr(sys.modules.get(module or ""), name, None) is not value:
            return None
        assert module is not None
        # Extension modules such as torch._C._nn are in sys.modules once their package is.
        self.modules.add(module)
        return f"{module}.{name}"

    def kept(self, value: Any) -> str:
        self.objects[name := f"object{len(self.objects)}"] = value
        return name
