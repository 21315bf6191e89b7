"""Multi-head latent attention (MLA), as in DeepSeek V2 and V3."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The only widths that the operators take. Narrower models are padded with zeros.
LATENT, ROPE = 512, 64
OPERATOR = "ascend_latent_attention"


def configure(config: "VllmConfig") -> None:
    """Call after the compiler has set its defaults."""
    if config.model_config is None or not config.model_config.use_mla:
        return
    if config.cache_config.prefix_match_unit:
        # vLLM would copy parts of blocks, and it does not know of our two planes.
        raise ValueError("MLA on Ascend caches whole blocks; leave --prefix-match-unit out.")
    # Groups of layers share memory block by block, and a drafter's blocks would straddle ours.
    if config.scheduler_config.disable_hybrid_kv_cache_manager is False:
        raise ValueError("With MLA on Ascend, leave --no-disable-hybrid-kv-cache-manager out.")
    config.scheduler_config.disable_hybrid_kv_cache_manager = True
    cuts = config.compilation_config.splitting_ops
    if cuts and f"vllm::{OPERATOR}" not in cuts:
        cuts.append(f"vllm::{OPERATOR}")
