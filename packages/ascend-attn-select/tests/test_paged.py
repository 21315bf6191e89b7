import random

import pytest
import torch

from ascend_attn_select import ParametersInvalid, configure
from ascend_attn_select.paged import DecodeShape, choose_decode, paged_decode, trial
from ascend_attn_select.paged.triton_kernels import attend_pages
from ascend_attn_select.selector import selector
from ascend_attn_select.table import Entry, machine

SHAPE = DecodeShape(torch.float16, 4, 2, 128, 128, batch=1)


def paged(lengths, queries, heads=4, kv_heads=2, size=64, block=16, dtype=torch.float16):
    """Scattered pages with NaN in every unused slot, and each request's own keys and values."""
    per_request = -(-max(lengths) // block) + 1
    pages = torch.randperm(len(lengths) * per_request).int().view(len(lengths), -1)
    caches = torch.full((2, pages.numel(), block, kv_heads * size), torch.nan, dtype=dtype)
    dense = [torch.randn(2, length, kv_heads * size).to(dtype) for length in lengths]
    for row, tokens, length in zip(pages, dense, lengths, strict=True):
        position = torch.arange(length)
        caches[:, row[position // block], position % block] = tokens
        row[-(-length // block) :] = -1
    query = torch.randn(len(lengths) * queries, heads + 2, size).to(dtype)
    return query, caches, pages, [each.unflatten(2, (kv_heads, size)) for each in dense]


def assert_decode(out, query, dense, window=None):
    queries = len(query) // len(dense)
    for got, rows, tokens in zip(
        out.cpu().split(queries), query.split(queries), dense, strict=True
    ):
        length = tokens.shape[1]
        mask = torch.ones(queries, length).tril(length - queries)
        mask = mask.triu(length - queries - (window or 10**6) + 1).bool()
        wide = [each.double().transpose(0, 1) for each in (rows, *tokens)]
        expected = torch.nn.functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
        tolerance = max(4 * torch.finfo(out.dtype).eps, 1e-5)
        torch.testing.assert_close(
            got.double(), expected.transpose(0, 1), atol=tolerance, rtol=tolerance
        )


def random_step(device, seed):
    rng = random.Random(seed)
    queries, kv_heads, group = rng.choice([1, 1, 3, 9]), rng.randint(1, 2), rng.choice([1, 4, 7])
    lengths = [rng.randint(1, 300), *rng.sample([0, 1, queries, 128, 129], 2)]
    sizes = rng.choice([64, 80, 128, 256]), rng.choice([16, 48, 128, 256])
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
    query, caches, pages, dense = paged(lengths, queries, kv_heads * group, kv_heads, *sizes, dtype)
    options = {"window": rng.choice([None, 1, 70]), "splits": rng.choice([1, 2, 5])}
    strided = query.to(device)[:, :-2]
    tensors = *caches.to(device), pages.to(device), torch.tensor(lengths).int().to(device)
    assert_decode(
        paged_decode(strided, *tensors, **options), query[:, :-2], dense, options["window"]
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_steps(device, seed):
    random_step(device, seed)


def test_the_reference_also_runs_on_a_device(accelerator):
    attend_pages._usable[torch.empty(0, device=accelerator).device] = False
    random_step(accelerator, 1)


@pytest.mark.simulator_only
@pytest.mark.parametrize("seed", range(6))
def test_the_triton_source_in_the_interpreter(npu, monkeypatch, seed):
    from ascend_attn_select.paged.triton_kernels import merge_splits

    for kernel in (attend_pages, merge_splits):
        monkeypatch.delattr(kernel.jit, "torch_reference")
    random_step(npu, seed)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_graph_follows_the_lengths_on_the_device(accelerator, splits):
    query, caches, pages, dense = paged([70, 33], queries=2)
    lengths = torch.zeros(2, dtype=torch.int32, device=accelerator)
    tensors = [each.to(accelerator) for each in (query, *caches, pages)]
    assert not paged_decode(*tensors, lengths, splits=splits).any()
    module = torch.get_device_module(accelerator)
    graph = module.NPUGraph() if accelerator.type == "npu" else module.CUDAGraph()
    with module.graph(graph):
        out = paged_decode(*tensors, lengths, splits=splits)
    for now in ([70, 33], [17, 0]):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        assert_decode(out, query, [each[:, :n] for each, n in zip(dense, now, strict=True)])


@pytest.mark.simulator_only
@pytest.mark.parametrize(("splits", "launches"), [(1, 1), (4, 2)])
def test_launch_counts(npu, splits, launches):
    import ascend_sim

    query, caches, pages, _ = paged([70], queries=1)
    tensors = [each.to(npu) for each in (query, *caches, pages, torch.tensor([70]))]
    with ascend_sim.count() as counts:
        paged_decode(*tensors, splits=splits)
    assert (counts.launches.total(), counts.synchronisations.total()) == (launches, 0)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda query: query[:3], "same number of query tokens"),
        (0, lambda query: query.float(), "one dtype"),
        (0, lambda query: query[:, ::3], "strided"),
        (0, lambda query: query[:, :3], "whole KV heads"),
        (2, lambda values: values[:1], "one shape"),
        (3, lambda table: table.long(), "int32"),
        (4, lambda lengths: lengths[:1], "a length"),
    ],
)
def test_bad_tensors_are_refused(position, change, message):
    query, caches, pages, _ = paged([7, 9], queries=2)
    tensors = [query, *caches, pages, torch.tensor([7, 9])]
    tensors[position] = change(tensors[position])
    with pytest.raises(ParametersInvalid, match=message):
        paged_decode(*tensors)


@pytest.mark.simulator_only
@pytest.mark.parametrize(("queries", "window"), [(1, None), (3, None), (2, 100)])
def test_the_vendors_time_includes_rebinding(npu, queries, window):
    import ascend_sim

    shape = DecodeShape(torch.float16, 2, 1, 128, 128, 1, queries, 900, window)
    with ascend_sim.count() as counts:
        choice = choose_decode(shape, npu)
    entry = selector().table.get(npu, shape.bucketed().key)
    assert (set(entry.microseconds), entry.rejected) == ({"vendor", "triton/1", "triton/4"}, {})
    assert counts.task_updates >= 12
    configure()
    with ascend_sim.count() as counts:
        assert choose_decode(shape, npu) == choice
    assert not counts.launches


@pytest.mark.simulator_only
def test_a_wrong_kernel_leaves_the_vendors(npu):
    import ascend_sim

    with ascend_sim.inject("wrong:attend_pages"):
        assert choose_decode(SHAPE, npu).kernel == "vendor"
    assert "wrong result" in selector().table.get(npu, SHAPE.bucketed().key).rejected["triton/1"]


def test_the_table_decides(accelerator):
    for winner, expected in (("triton/8", ("triton", 8)), ("vendor", ("vendor", 1))):
        entries = {SHAPE.bucketed().key: Entry(winner, {}, {})}
        selector().table.add({machine(accelerator): entries}, prefer_added=True)
        assert choose_decode(SHAPE, accelerator)[:2] == expected


def test_a_pin_times_nothing(accelerator, monkeypatch, table_path):
    monkeypatch.setattr(trial, "race", None)
    monkeypatch.setenv("ASCEND_ATTN_DECODE", "Triton")
    assert choose_decode(SHAPE, accelerator).kernel == "triton"
    assert choose_decode(SHAPE, accelerator, pin="vendor").kernel == "vendor"
    assert not table_path.exists()
    with pytest.raises(ParametersInvalid, match="pinned to triton, but"):
        choose_decode(DecodeShape(torch.float16, 4, 2, 512, 128, 1), accelerator)
    with pytest.raises(ParametersInvalid, match="auto, vendor, triton"):
        choose_decode(SHAPE, accelerator, pin="fast")


def test_a_whole_server_needs_few_buckets():
    shapes = [DecodeShape(torch.bfloat16, 32, 8, 128, 128, n, 1, 4096) for n in range(1, 513)]
    assert len({shape.bucketed() for shape in shapes}) == 4


def test_one_ranks_obstacle_is_every_ranks(npu, monkeypatch):
    """Ranks that chose differently would then ask about different sizes, and hang."""
    from ascend_attn_select.paged import choice

    def gather(found, mine, group):
        found[:] = mine, "its check was stopped"

    monkeypatch.setattr(choice.dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(choice.dist, "all_gather_object", gather)
    monkeypatch.setattr(choice, "agree", lambda group: None)
    shape = DecodeShape(torch.float16, 4, 2, 64, 128, 2, 1, 1024, None)
    assert choose_decode(shape, npu, pin="triton").kernel == "triton"
    chosen = choose_decode(shape, npu, pin="auto", group=object())
    assert (chosen.kernel, chosen.reason) == ("vendor", "its check was stopped")
