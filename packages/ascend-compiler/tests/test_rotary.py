import pytest
import torch
import torch_npu
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

PROPERTY = settings(
    max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
ALL_THREE = {"qk_norm + rotary": 1, "rotary + KV write": 1}


def half(*shape):
    return torch.randn(shape).half()


def angles(*shape):
    """cos and sin. Their two halves differ, although most models repeat the first."""
    turns = torch.rand(shape) * 6
    return turns.cos().half(), turns.sin().half()


def rotate(x, cos, sin):
    x1, x2 = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-x2, x1), dim=-1) * sin


def rotate_partly(x, cos, sin):
    size = cos.shape[-1]
    return torch.cat([rotate(x[..., :size], cos, sin), x[..., size:]], -1)


def rotate_by_halves(x, cos, sin):
    x1, x2 = x.chunk(2, -1)
    return torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), -1)


def rotate_commuted(x, cos, sin):
    x1, x2 = x.split(32, 3)
    return sin * torch.concat([x2.neg(), x1], 3) + cos * x


@pytest.mark.parametrize(
    ("function", "q", "k", "cos"),
    [
        (rotate, (2, 4, 5, 64), (2, 2, 5, 64), (2, 1, 5, 64)),
        (rotate, (2, 4, 5, 64), (2, 2, 5, 64), (5, 64)),
        (rotate, (2, 4, 1, 64), (2, 4, 1, 64), (2, 1, 1, 64)),
        (rotate, (2, 5, 4, 64), (2, 5, 1, 64), (1, 5, 1, 64)),
        (rotate, (5, 4, 64), (5, 2, 64), (5, 1, 64)),
        (rotate_partly, (2, 4, 5, 64), (2, 2, 5, 64), (1, 1, 5, 16)),
        (rotate_by_halves, (5, 4, 64), (5, 2, 64), (5, 1, 32)),
        (rotate_commuted, (2, 4, 5, 64), (2, 2, 5, 64), (2, 1, 5, 64)),
    ],
)
def test_layouts_and_spellings(fired, function, q, k, cos):
    def layer(q, k, cos, sin):
        return function(q, cos, sin), function(k, cos, sin)

    assert fired(layer, half(*q), half(*k), *angles(*cos)) == {"rotary": 1}


@pytest.mark.parametrize(
    ("x", "cos", "count"),
    [
        ((2, 4, 5, 64), (2, 1, 5, 64), 1),
        ((5, 2, 4, 24), (5, 1, 1, 24), 1),
        ((5, 4, 64), (5, 1, 64), 1),
        ((1, 2, 3, 896), (1, 1, 3, 896), 0),
        ((1000, 2, 3, 8), (1, 1, 3, 8), 0),
        ((2, 4, 5, 64), (1, 4, 5, 64), 0),
    ],
)
def test_one_tensor_within_the_operators_limits(fired, x, cos, count):
    assert fired(rotate, half(*x), *angles(*cos)).get("rotary", 0) == count


@PROPERTY
@given(
    changes=st.sets(
        st.sampled_from(["no minus", "swapped", "other x", "subtracted", "uneven", "other dim"]),
        max_size=2,
    ),
    same_angles=st.booleans(),
)
def test_near_misses_of_rotary(fired, changes, same_angles):
    def near(x, cos, sin):
        cut = 8 if "uneven" in changes else 16
        dim = -2 if "other dim" in changes else -1
        x1, x2 = x.split([cut, 32 - cut], dim)
        x1, x2 = (x2, x1) if "swapped" in changes else (x1, x2)
        turned = torch.cat((x2 if "no minus" in changes else -x2, x1), dim) * sin
        straight = (x.flip(0) if "other x" in changes else x) * cos
        return straight - turned if "subtracted" in changes else straight + turned

    def layer(q, k, cos, sin):
        return near(q, cos, sin), near(k, *((cos, sin) if same_angles else (sin, cos)))

    found = fired(layer, half(2, 2, 32, 32), half(2, 2, 32, 32), *angles(1, 1, 32, 32))
    assert found == ({} if changes else {"rotary": 1 if same_angles else 2})


def attention_inputs(
    by_head=lambda x: x.view(*x.shape[:-1], -1, 64),
    rotary_mode="half",
    k_eps=1e-6,
    between=lambda q, k: None,
    key=lambda k: k,
):
    def layer(qkv, positions, table, q_weight, k_weight, key_cache, value_cache, slots):
        q, k, v = qkv.split([256, 128, 128], -1)
        q = torch_npu.npu_rms_norm(by_head(q), q_weight, 1e-6)[0].reshape(-1, 256)
        k = torch_npu.npu_rms_norm(by_head(k), k_weight, k_eps)[0].reshape(-1, 128)
        q, k = torch_npu.npu_mrope(positions, q, k, table, 64, rotary_mode=rotary_mode)
        q, extra = q.view(-1, 4, 64), between(q, k)
        k, v = key(k.view(-1, 2, 64)), v.view(-1, 2, 64).contiguous()
        torch_npu.npu_scatter_pa_kv_cache(k, v, key_cache, value_cache, slots, cache_mode="Norm")
        return q, k, extra

    return layer


def attention_arguments(rotary_size=64, norm_size=64):
    table = torch.cat(angles(50, rotary_size // 2), -1)
    caches = half(3, 16, 2, 64), half(3, 16, 2, 64)
    slots = torch.tensor([7, -1, 40, 0, 18], dtype=torch.int32)
    return half(5, 512), torch.randperm(50)[:5], table, *half(2, norm_size), *caches, slots


@pytest.mark.parametrize(
    ("layer", "rotary_size"),
    [
        (attention_inputs(), 64),
        (attention_inputs(), 32),
        (attention_inputs(rotary_mode="interleave", k_eps=0.3), 32),
        (attention_inputs(lambda x: x.view(5, x.shape[1] // 64, 64)), 64),
        (attention_inputs(lambda x: x.unflatten(1, (-1, 64))), 64),
        (attention_inputs(lambda x: x.reshape(-1, 64)), 64),
        (attention_inputs(lambda x: x.contiguous().view(1, 5, -1, 64)), 64),
    ],
)
def test_split_norm_rotary_and_kv_write_are_one_kernel(compare, layer, rotary_size):
    report = compare(layer, *attention_arguments(rotary_size))
    assert {name: report.fired[name] for name in ALL_THREE} == ALL_THREE
    assert report.kernels_after == 1


def test_a_norm_over_several_heads_stays_outside(fired):
    layer = attention_inputs(lambda x: x.view(5, -1, 128))
    assert fired(layer, *attention_arguments(norm_size=128)) == {"rotary + KV write": 1}


@pytest.mark.parametrize(
    "layer",
    [
        attention_inputs(between=lambda q, k: q.sin()),
        attention_inputs(between=lambda q, k: k.mul_(2)),
        attention_inputs(key=lambda k: k.flip(0)),
    ],
    ids=["q read first", "k written", "other key"],
)
def test_a_write_that_cannot_join_stays_outside(fired, layer):
    assert fired(layer, *attention_arguments()) == {"qk_norm + rotary": 1}


def test_the_switch_leaves_the_vendors_operators(fired):
    assert fired(attention_inputs(), *attention_arguments(), fuse_qknorm_rope=False) == {}


def test_a_result_that_is_written_through_a_view_keeps_its_strides(compare):
    def layer(q, k, cos, sin):
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        q.view(-1).mul_(3)
        return q, k

    compare(layer, half(2, 4, 5, 64), half(2, 2, 5, 64), *angles(2, 1, 5, 64))
