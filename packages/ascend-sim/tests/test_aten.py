"""torch's own operators give the CPU's results on the device."""

import pytest
import torch
import torch.nn.functional as F

CASES = """
x + y | x * 2 | 2 - x | x / 3 | 1 / y | x ** 2 | 2 ** x | i * 2.5 | i // 2 | i % 3 | i / 2
x.half() * 2.0 | x.half().sum() * 0.1 | x[0, 0].half() + 1 | i + True | m & (x > 0) | ~m
x.add_(y, alpha=2) | x.mul_(x) | x.t().add_(1) | x[:, ::2].zero_() | x.fill_(-0.0) | x.zero_()
torch.add(x, y, out=x.new_empty(0)) | x + torch.tensor(2.0) | x.clamp(-0.5, 0.5) | x.neg().abs()
x @ y.t() | x.half() @ y.half().t() | F.linear(x, y, y[:, 0]) | torch.bmm(x[None], y.t()[None])
torch.einsum("ab,cb->ac", x, y) | torch.outer(x[0], y[0]) | torch.addmm(y[:, :4], x, y.t())
x.softmax(-1) | x.softmax(-1, torch.float16) | x.log_softmax(0) | x.logsumexp(1) | x.cumsum(1)
F.silu(x) | F.gelu(x, approximate="tanh") | x.sigmoid() | F.softplus(x) | F.logsigmoid(x)
F.layer_norm(x, (6,), y[0], y[1]) | F.rms_norm(x, (6,)) | F.group_norm(x[..., None], 2)
F.normalize(x) | x.norm(dim=1) | x.var(1) | x.mean(0) | x.amax(1) | x.max(1) | x.max() | x.min(y)
x.argmax(1) | x.sort(1) | x.argsort(1) | x.argsort(stable=True) | x.topk(2) | x.kthvalue(2)
m.any() | m.all(1) | m.sum() | x.isnan() | torch.isin(i, i[:2]) | torch.where(m, x, 0.0)
x[i] | x[:, i] | x[m] | x[m[:, 0], 1:] | x[torch.tensor([0, 2])] | x.index_select(0, i)
x.gather(1, i[:, None]) | x.scatter(1, i[:, None], 7.0) | x.scatter_add(1, i[:, None], y)
x.index_put_((i[:2],), y[:2]) | x.index_put_((m,), y[0, 0]) | x.index_put_((m,), y[m])
x.index_copy_(0, i[:2], y[:2]) | x.index_add_(0, i, y) | x.index_fill_(1, i, 3.0)
x.masked_fill(m, -1.0) | x.masked_select(m) | x.masked_scatter(m, y) | F.embedding(i, x)
m.nonzero() | torch.where(m) | i.unique(return_counts=True) | i.bincount() | F.one_hot(i)
F.one_hot(i, 5) | x.repeat_interleave(2, 0) | x.repeat_interleave(i, 0) | i.repeat_interleave(i)
x.repeat_interleave(i, 0, output_size=7) | torch.searchsorted(x[0].sort()[0], y[0])
torch.equal(x, x + 0) | torch.equal(x, y) | torch.allclose(x, y) | x[1, 2].item() | x.tolist()
torch.cat([x, y], 1) | torch.stack([x, y]) | x.t().contiguous() | x.t().reshape(-1) | x.t().clone()
x.repeat(2, 1) | x.flip(0) | x.roll(1, 0) | x.tril() | F.pad(x, (1, 2)) | x.expand(2, 4, 6) + 0
x.to(torch.bfloat16) | x.t().to(torch.int32) | x.cpu().to(x.device, torch.half)
x.view(torch.uint8)
x.copy_(y[0]) | x.t().copy_(y.t().cpu()) | x.copy_(i[:, None]) | x.t().to("cpu", torch.half)
x.clone().resize_(30)[:24] | x.new_zeros(3) | torch.ones_like(x) | x.new_full((2,), 3) | x[:0] + 1
torch.arange(5, device=x.device) | torch.eye(3, device=x.device) | x.new_tensor([1, 2])
torch.linspace(0, 1, 5, device=x.device) | torch._foreach_add([x, y], 1) | x.diff() | x.diag()
torch.polar(x.abs(), y) | torch.view_as_complex(x.view(4, 3, 2)) * 2j | x.fill_diagonal_(1)
F.conv1d(x[None], y[:, :, None][:, :4]) | F.conv2d(x[None, None], y[None, None, :2, :2])
F.interpolate(x[None, None], scale_factor=2) | F.avg_pool2d(x[None], 2) | F.max_pool2d(x[None], 2)
F.cross_entropy(x, i) | F.l1_loss(x, y) | torch.cdist(x, y) | x.nan_to_num() | m.__ior__(m.flip(0))
"""


def inputs(device):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 4, 6, generator=generator)
    tensors = {"x": x, "y": y, "m": y > 0, "i": torch.tensor([3, 0, 1, 3])}
    return {"torch": torch, "F": F} | {k: v.clone().to(device) for k, v in tensors.items()}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("case", CASES.strip().replace("\n", " | ").split(" | "))
def test_matches_cpu(npu, case, inference):
    with torch.inference_mode(inference):
        on_npu, on_cpu = inputs(npu), inputs("cpu")
        actual, expected = eval(case, on_npu), eval(case, on_cpu)
        torch.testing.assert_close(actual, expected, check_device=False)
        torch.testing.assert_close(on_npu["x"].cpu(), on_cpu["x"])


def test_gradients_match_cpu(npu):
    def gradient(device):
        given = inputs(device)
        x = given["x"].requires_grad_()
        (F.silu(x.mm(given["y"].t())).softmax(-1) ** 2).sum().backward()
        return x.grad.cpu()

    torch.testing.assert_close(gradient(npu), gradient("cpu"))


def test_random_numbers_follow_the_device_generator_alone(npu):
    def draw(seed):
        generator = torch.Generator(npu).manual_seed(seed)
        return [torch.empty(64, device=npu).exponential_(generator=generator).cpu() for _ in "ab"]

    hosts = torch.get_rng_state()
    (first, second), again, other = draw(1), draw(1), draw(2)
    assert torch.equal(first, again[0]) and torch.equal(second, again[1])
    assert not torch.equal(first, second) and not torch.equal(first, other[0])
    assert torch.equal(hosts, torch.get_rng_state())


@pytest.mark.parametrize(
    "case",
    [
        "torch.randn(64, device=x.device)",
        "torch.rand_like(x)",
        "torch.randint(99, (64,), device=x.device)",
        "torch.randperm(64, device=x.device)",
        "torch.multinomial(x.abs(), 20, True)",
        "F.dropout(x)",
    ],
)
def test_a_seed_repeats_a_draw(npu, case):
    def draw(seed):
        torch.npu.manual_seed(seed)
        return eval(case, inputs(npu)).cpu()

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_product_with_a_large_weight(npu, rows):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-2, 3, (n, 512), generator=generator) for n in (rows, 1024))
    product = F.linear(x.bfloat16().to(npu), weight.bfloat16().to(npu))
    assert torch.equal(product.cpu(), (x @ weight.t()).bfloat16())
