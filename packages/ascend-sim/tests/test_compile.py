"""torch.compile with the wheel's own backends."""

import multiprocessing

import pytest
import torch
import torch_npu

import ascend_sim


def block(x, weight, cache):
    normed = torch_npu.npu_rms_norm(x, weight[0])[0]
    cache.add_(1)
    return torch.nn.functional.silu(normed @ weight) + cache


def compare(compiled, rows=(3, 5, 5)):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(32, 32, generator=generator).npu()
    mine, theirs = torch.zeros(2, 32, device="npu")
    for count in rows:
        x = torch.randn(count, 32, generator=generator).npu()
        expected = block(x, weight, theirs)
        with ascend_sim.count() as counts:
            actual = compiled(x, weight, mine)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), equal_nan=True)
        assert torch.equal(mine.cpu(), theirs.cpu())
    return counts


def torchair_backend(mode):
    import torchair

    config = torchair.CompilerConfig()
    config.mode = mode
    return torchair.get_npu_backend(compiler_config=config)


class Model(torch.nn.Module):
    def forward(self, x, weight, cache):
        return block(x, weight, cache)


def cached(folder):
    import torchair

    return torchair.inference.cache_compile(Model().forward, cache_dir=folder, dynamic=True)


def in_every_mode(folder):
    from ascend_sim import graph_engine

    torchair_backend("max-autotune")
    cold = multiprocessing.get_context("fork").Process(target=lambda: compare(cached(folder)))
    cold.start()
    cold.join()
    counts = {"cached": compare(cached(folder))}
    assert cold.exitcode == 0 and not torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for mode in ("max-autotune", "reduce-overhead", "npugraph_ex"):
        torch._dynamo.reset()
        backend = mode if mode == "npugraph_ex" else torchair_backend(mode)
        counts[mode] = compare(torch.compile(block, backend=backend, fullgraph=True), (5, 5, 5))
    converted = [{node.type for node in graph.op} for graph in graph_engine.loaded]
    unknown = torch.compile(lambda x: x.logcumsumexp(0), backend=torchair_backend("max-autotune"))
    with pytest.raises(Exception, match=r"not implemented|not support"):
        unknown(torch.ones(3, device="npu"))
    return counts, converted


def cached_without_arithmetic(folder):
    x = torch.ones(32, 32, device="npu")
    with ascend_sim.count() as counts:
        shape = cached(folder)(x.new_empty(7, 32), x, x.new_empty(32)).shape
    return shape, counts.launches


def test_every_backend_gives_the_eager_result(tmp_path):
    counts, converted = ascend_sim.run(in_every_mode, str(tmp_path), chip="a2")
    assert counts["reduce-overhead"].replays == counts["npugraph_ex"].replays == 1
    assert counts["max-autotune"].launches == counts["cached"].launches == {"GraphEngine": 1}
    assert converted and all("RmsNorm" in types for types in converted)
    timed = ascend_sim.run(cached_without_arithmetic, str(tmp_path), timing=True)
    assert timed == ((7, 32), {"GraphEngine": 1})
