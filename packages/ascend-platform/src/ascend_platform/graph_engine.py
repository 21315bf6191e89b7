"""Hands `torchair_graph_config` to the package that implements it."""

from importlib.metadata import entry_points

from vllm.config import VllmConfig

from ascend_platform.carried_over import report_no_effect
from ascend_platform.settings import Settings


def configure(config: VllmConfig) -> None:
    """Unless the mode is enabled, that package is not even imported."""
    section = Settings.of(config).torchair_graph_config or {}
    if not section.get("enabled"):
        if section.keys() - {"enabled"}:
            report_no_effect("torchair_graph_config", 'it lacks "enabled": true')
        return
    for entry in entry_points(group="ascend_platform.graph_modes", name="torchair"):
        entry.load()(config)
        return
    raise ValueError(
        "torchair_graph_config is enabled, but its package is not installed. In a clone, run `pip "
        "install packages/ascend-compiler packages/ascend-torchair-models`, or remove the key to "
        "use the platform's graphs."
    )
