"""`--quantization ascend`: checkpoints written by ModelSlim. Importing this file registers it."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists

from ascend_platform.quantisation.description import FILE, FLOAT, summarise
from ascend_platform.quantisation.formats import MODELSLIM

# Drafters do not always say what their layers merge.
_MERGED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}


@register_quantization_config("ascend")
class ModelSlimConfig(QuantizationConfig):
    def __init__(self, schemes: dict[str, str] | None = None) -> None:
        super().__init__()
        self.schemes, self.file = schemes, FILE

    @cached_property
    def shifted(self) -> bool:
        """Whether outlier suppression gave norms a bias, which the layers after them undo."""
        return any(name.endswith("norm.bias") for name in self.schemes or ())

    @classmethod
    def get_name(cls) -> str:
        return "ascend"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # vLLM would read the file again for each drafter, and not name it in errors.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config.get("schemes"))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Older writers copy the description into config.json, with no method's name."""
        return "ascend" if "model_quant_type" in hf_quant_cfg else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.file = str(Path(model_name, FILE))
        if self.schemes is None:
            self.schemes = summarise(model_name, revision)
        if hf_config is not None:
            # From here it reaches the workers and the compilation cache's key.
            hf_config.quantization_config = {"quant_method": "ascend", "schemes": self.schemes}

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        assert self.schemes is not None
        self.schemes = self.schemes | hf_to_vllm_mapper.apply_dict(self.schemes)

    def described(self, module: str, tensor: str) -> dict[str, str | None]:
        """The scheme, or None, of `tensor` in each stored module that is part of `module`."""
        assert self.schemes is not None
        parent, dot, last = module.rpartition(".")
        parts = (_MERGED | self.packed_modules_mapping).get(last, [last])
        whole = f"{module}.weight" in self.schemes
        names = [f"{parent}{dot}{part}.{tensor}" for part in ([last] if whole else parts)]
        return {name: self.schemes.get(name) for name in names}

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        # These would add a second to the start of every engine's front end.
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from ascend_platform.quantisation.experts import QuantisedExperts
        from ascend_platform.quantisation.linear import QuantisedLinear

        if isinstance(layer, LinearBase):
            scheme = self._scheme(prefix)
            return (
                QuantisedLinear(MODELSLIM[scheme], self.shifted)
                if scheme != FLOAT
                else UnquantizedLinearMethod()
            )
        if not isinstance(layer, RoutedExperts):
            return None
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        if not any(self.described(f"{prefix}.{names[2]}", "weight").values()):
            return None  # Stacked in one float tensor; quantised experts are stored one by one.
        gate, up, down = modules = [f"{prefix}.{name}" for name in names]
        for module in modules:
            if any(self.described(module, "bias").values()):
                raise ValueError(f"{self.file}: {module} has a bias, which experts cannot take.")
        schemes = self._scheme(gate, up), self._scheme(down)
        if FLOAT not in schemes:
            return QuantisedExperts(layer, *(MODELSLIM[scheme] for scheme in schemes))
        self._scheme(*modules)
        return None

    def _scheme(self, *modules: str) -> str:
        """The one scheme of modules that run together."""
        found = {k: v for module in modules for k, v in self.described(module, "weight").items()}
        for name, scheme in found.items():
            if scheme is None:
                raise ValueError(
                    f"{self.file} does not describe {name}, which this model has. Check that the "
                    "file belongs to this checkpoint."
                )
        if len(set(found.values())) > 1:
            listed = ", ".join(f"{name} is {scheme}" for name, scheme in found.items())
            raise ValueError(f"{self.file}: {listed}. They run as one, so quantise them alike.")
        return str(found.popitem()[1])


def detect(config: VllmConfig) -> None:
    """ModelSlim leaves no trace in config.json, so look for its file beside model and drafter."""
    target = config.model_config
    draft = config.speculative_config and config.speculative_config.draft_model_config
    for model in (target, draft) if draft else (target,):
        if model.quantization is None and file_or_path_exists(model.model, FILE, model.revision):
            model.quantization = "ascend"
        if model.quantization != "ascend":
            continue
        if model is target:
            config.quant_config = config.quant_config or config._get_quantization_config(
                target, config.load_config
            )
        elif model.model == target.model:
            model.hf_config.quantization_config = target.hf_config.quantization_config
        else:
            config._get_quantization_config(model, config.load_config)
