"""Engines whose decode steps are Graph Engine's graphs, and what those graphs hold."""

import json
from collections import Counter
from contextlib import contextmanager

from engines import UNCOMPILED, engine
from quantisers import PROJECTIONS

OVERLAP = {"enable_multistream_mla": True, "enable_multistream_moe": True}
INT8 = {r"(?<!kv_b)(?<!eh)" + PROJECTIONS: "W8A8_DYNAMIC"}
INT4 = INT8 | {r"\.experts\..*_proj$": "W4A8_DYNAMIC"}


@contextmanager
def torchair_engine(model, section=(), additional=(), **options):
    section = {"enabled": True, "graph_batch_sizes": [4]} | dict(section)
    options = UNCOMPILED | {"max_num_seqs": 4, "kv_cache_memory_bytes": 8 << 20} | options
    additional = {"torchair_graph_config": section} | dict(additional)
    with engine(str(model), additional_config=additional, **options) as llm:
        llm.collective_rpc(_forget_warm_up)
        yield llm


def _forget_warm_up(worker):
    worker.model_runner.cudagraph_manager.eager_decode_steps = 0


def report(worker):
    """For `collective_rpc`: the graphs that this worker made, and their operators and streams."""
    from ascend_sim.graph_engine import loaded

    maker, runner = worker.maker, worker.model_runner
    graphs = loaded[-(maker.traced + maker.loaded) :]
    streams = {}
    for node in graphs[0].op:
        if "_user_stream_label" in node.attr:
            streams.setdefault(node.attr["_user_stream_label"].s.decode(), set()).add(node.type)
    return {
        "made": (maker.traced, maker.loaded),
        "operators": [Counter(node.type for node in graph.op) for graph in graphs],
        "streams": streams,
        "blocks": runner.kv_cache_config.num_blocks,
        "eager": runner.cudagraph_manager.eager_decode_steps,
    }


class Reporting:
    """A worker extension, for engines that take only the names of methods."""

    forget_warm_up = _forget_warm_up

    def report_graphs(self):
        return json.dumps(report(self), default=list)


def assert_whole(found, layers):
    """Each graph has every layer, and writes the KV cache in place."""
    assert not found["eager"]
    for operators in map(Counter, found["operators"]):
        writers = ("ScatterPaKvCache", "KvRmsNormRopeCache", "MlaPrologV3")
        assert operators["FusedInferAttentionScore"] == layers
        assert sum(operators[name] for name in writers) == layers
        assert not operators["TensorMove"] and not operators["Assign"]
