"""Calls are joined only where the ops show that no row can affect another."""

import random

import pytest
from support.torch_models import devices, joined, net, reasons, rows

from threadctx.integrations.torch import ModelPool

ROWS = 3


def right_steps(device):
    """Each takes and gives a tensor of (rows, 4, 6), and keeps the rows apart."""
    import torch
    from torch import nn
    from torch.nn import functional as f

    def layer(module, call=lambda module, x: module(x)):
        module.to(device).eval().requires_grad_(False)
        return lambda x: call(module, x)

    def filled(x):
        whole = x.new_zeros(len(x), 4, 6)
        whole[:, :2], whole[:, 2:] = x[:, 2:], x[:, :2]
        return whole

    def edited(x):
        y = x.clone()
        y[y > 0.9] = 0.5
        y[:, torch.arange(1, 3, device=x.device)] = 0.25
        return y.transpose(0, 1).mul_(2).transpose(0, 1)

    def picked(x):
        return x + x[torch.arange(len(x), device=x.device), x[:, :, 0].argmax(1)][:, None]

    def image(function):
        return lambda x: f.interpolate(function(x[:, None]), (4, 6)).mean(1)

    def like(x, *shape):
        return torch.arange(1.0, 1 + torch.Size(shape).numel(), device=x.device).view(shape) / 24

    encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return [
        *(filled, edited, picked, torch.tanh, f.gelu, f.hardswish, f.softplus, f.logsigmoid),
        torch.inference_mode()(layer(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)))),
        *(torch.tril, f.normalize, lambda x: x.softmax(-1), lambda x: x.log_softmax(1)),
        lambda x: x - x.amax((1, 2), keepdim=True) + x.var(1)[:, None] + x.logsumexp(2, True),
        lambda x: x.cumsum(1).flip(2).roll(1, 1) + x.sort(2)[0] + x.topk(4, 1)[0],
        lambda x: x.gather(1, x.argsort(1)) + x.scatter(2, x.argsort(2), x),
        lambda x: torch.where(x > x.mean(1, keepdim=True), x, -x).masked_fill(x > 0.9, 0),
        lambda x: torch.cat([x[:, 2:], x[:, :2]], 1) + torch.stack(x.unbind(2), -1),
        lambda x: x.permute(1, 2, 0).contiguous().sin().permute(2, 0, 1),
        lambda x: (x.transpose(0, 1).reshape(-1, 6) @ like(x, 6, 6)).view(4, -1, 6).transpose(0, 1),
        lambda x: (x @ x.mT) @ x / 24 + like(x, 4, 4) @ x + (x @ like(x, 6))[..., None],
        lambda x: torch.einsum("bij,bkj->bik", x, x).repeat(1, 1, 2)[..., :6] / 6,
        lambda x: x + like(x, 1, 4, 6).repeat(len(x), 1, 1) + like(x, 6).expand_as(x),
        lambda x: f.embedding((x[..., 0].sigmoid() * 4).long(), like(x, 5, 6)),
        lambda x: x.index_select(1, torch.arange(3, -1, -1, device=x.device)),
        lambda x: like(x, 5, 6)[(x[..., 0].sigmoid() * 4).long()],
        lambda x: f.pad(x, (1, 1))[..., :6] + f.pad(x, (2, 0), "reflect")[..., :6],
        lambda x: f.pad(x, (0, 2)).unfold(2, 3, 1).mean(-1) + f.glu(x.repeat(1, 1, 2)),
        lambda x: f.scaled_dot_product_attention(*[f.pad(x, (0, 2))[:, None]] * 3)[:, 0, :, :6],
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2, 6),
        lambda x: x + torch.cdist(x, x).mean(2, True) + torch.isin(x.long(), like(x, 2).long()),
        lambda x: f.instance_norm(x) + f.group_norm(x, 2) + f.layer_norm(x, [6]),
        image(lambda x: f.max_pool2d(x, 2) + f.avg_pool2d(x, 2) + f.adaptive_avg_pool2d(x, (2, 3))),
        image(lambda x: f.interpolate(x, scale_factor=2, mode="bilinear")),
        image(lambda x: f.pixel_shuffle(f.pixel_unshuffle(x, 2), 2)),
        image(lambda x: f.fold(f.unfold(x, 2), (4, 6), 2)),
        image(lambda x: f.grid_sample(x, x.view(-1, 4, 3, 2).tanh(), align_corners=True)),
        *map(layer, (nn.Linear(6, 6), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.PReLU(4), encoder)),
        layer(
            nn.LSTM(6, 6, 2, batch_first=True),
            lambda lstm, x: lstm(x)[0] + lstm(x)[1][0][1, :, None],
        ),
        layer(nn.GRU(6, 6), lambda gru, x: gru(x.transpose(0, 1))[0].transpose(0, 1)),
        layer(nn.LSTMCell(6, 6), lambda cell, x: x + cell(x[:, 0])[0][:, None]),
        layer(nn.MultiheadAttention(6, 2, batch_first=True), lambda heads, x: heads(x, x, x)[0]),
    ]


def mixing_steps(device):
    """Some of them show it only for rare values."""
    import torch
    from torch import nn
    from torch.nn import functional as f

    def through_a_view(x):
        y = x.clone()
        y[0] = 0
        return y

    def into_positions(x):
        whole = torch.arange(len(x) * 24.0, device=x.device).view(-1, 4, 6)
        whole[:, :2] = x[:, :2]
        return whole

    def numbers(x):
        return torch.arange(len(x), device=x.device)

    gru, table = nn.GRU(6, 6).to(device).eval(), torch.zeros(64, 4, 6, device=device)
    return [
        *(through_a_view, into_positions, lambda x: x - x.mean(0), lambda x: x.cumsum(0)),
        *(lambda x: x.flip(0), lambda x: x.roll(1), lambda x: x.softmax(0), lambda x: x.sort(0)[0]),
        lambda x: x / 255 if x.max() > 50 else x,
        lambda x: torch.where(x.max() > 50, x / 255, x),
        lambda x: x / x.abs().max().clamp(min=50),
        lambda x: x * 0 if x.isnan().any() else x,
        lambda x: x / max(50.0, *x.flatten().tolist()),
        lambda x: x / max(50.0, float(x.cpu().numpy().max())),
        lambda x: x + len(x[x > 50]),
        lambda x: x / len(x),
        lambda x: x.relu() if len(x) == 1 else x.abs(),
        lambda x: x + 1e-6 * torch.full_like(x, len(x)),
        lambda x: x + 1e-6 * numbers(x)[:, None, None],
        lambda x: x + table[: len(x)],
        lambda x: x + x[:1],
        lambda x: (
            x
            + torch.mm(x[:, 0].T, x.new_ones(len(x), len(x)), out=x.new_empty(6, len(x))).T[:, None]
        ),
        torch.inference_mode()(lambda x: x - x.mean(0)),
        lambda x: x[numbers(x).flip(0)],
        lambda x: x[(x[:, 0, 0] > 50).long() * -1 + numbers(x)],
        lambda x: x.index_select(0, x[:, 0, 0].argsort()),
        lambda x: x.gather(0, x.argsort(0)),
        lambda x: x.view(4, -1, 6).transpose(0, 1).reshape(x.shape),
        lambda x: x.transpose(0, 1).reshape(x.shape),
        lambda x: (x.flatten(1) @ x.flatten(1).T @ x.flatten(1)).view(x.shape),
        lambda x: x + (x[:, 0, 0][:, None] + x[:, 0, 0]).mean(1)[:, None, None],
        lambda x: f.batch_norm(x, None, None, training=True),
        lambda x: f.layer_norm(x, x.shape),
        lambda x: f.pad(x, (0, 0, 0, 0, 1, 0))[:-1],
        lambda x: f.conv1d(x[:, 0], x.new_ones(len(x), len(x), 1))[:, None] + x,
        lambda x: f.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1),
        lambda x: torch.tril(x.permute(1, 2, 0)).permute(2, 0, 1),
        lambda x: gru(x)[0],
    ]


def inputs(count, chance):
    import torch

    return [torch.randn(1, 4, 6) * (255 if chance.random() < 0.1 else 1) for _ in range(count)]


def alone_in_a_pool(steps, device, chance):
    """Checks the answers against the model's own. Returns how many of 2 * ROWS calls ran alone."""
    import torch

    def forward(_, x):
        for step in steps:
            x = step(x)
        return x

    module = net(forward, device)
    with ModelPool(module, 1, replay=True, max_batch_size=ROWS) as pool, torch.no_grad():
        module(inputs(1, chance)[0].to(device))
        pool.warm_up(torch.randn(1, 4, 6))
        answers, alone = joined(pool, xs := inputs(2 * ROWS, chance))
        for answer, x in zip(answers, xs):
            right = module(x.to(device)).cpu()
            slack = (1e-4 if device == "cpu" else 5e-3) * (1 + right.abs().max().item())
            torch.testing.assert_close(answer, right, rtol=0, atol=slack, equal_nan=True)
        return alone and reasons(pool)


@devices
def test_each_rule_against_the_real_op(device):
    chance = random.Random(0)
    found = {
        at: alone_in_a_pool([step], device, chance) for at, step in enumerate(right_steps(device))
    }
    assert {at: why for at, why in found.items() if why} == {}


@devices
def test_what_mixes_rows_is_refused(device):
    chance, steps = random.Random(0), mixing_steps(device)
    assert [
        at for at, step in enumerate(steps) if not alone_in_a_pool([step], device, chance)
    ] == []


@devices
def test_random_models_give_their_own_answers(device, scale):
    import torch

    right, mixing, counts = right_steps(device)[3:], mixing_steps(device), [0, 0]
    # Rounding decides a ranking or an index of values that an earlier step has made equal.
    smooth = [step for step in right if not {"argsort", "long", "where"} & {*step_names(step)}]
    for seed in range(25 * scale):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        steps = [chance.choice(right), *chance.choices(smooth, k=2)]
        if seed % 2:
            steps.insert(chance.randrange(2), chance.choice(mixing))
        counts[seed % 2] += not alone_in_a_pool(steps, device, chance)
    assert (counts[0] > 8 * scale, counts[1]) == (True, 0)


def step_names(step):
    return getattr(getattr(step, "__code__", None), "co_names", ())


@devices
def test_a_reason_names_the_op_and_the_line(device):
    def centre(m, x):
        return x - x.mean(0)

    with ModelPool(net(centre, device), 1, replay=True, max_batch_size=4) as pool:
        pool.warm_up(rows())
        joined(pool, [rows() for _ in range(4)])
        line = centre.__code__.co_firstlineno + 1
        assert f"mean works across rows, at {__file__}:{line}" in reasons(pool)


@devices
def test_each_caller_gets_the_shape_that_it_would_get_alone(device):
    module = net(lambda m, x: m.layer(x).squeeze(), device)
    with ModelPool(module, 1, replay=True, max_batch_size=8) as pool:
        for _ in range(8):
            answers, alone = joined(pool, [rows(n) for n in (2, 2, 2, 1)])
            assert [each.shape for each in answers] == [(2, 4)] * 3 + [(4,)]
        assert alone < 4


@pytest.mark.torch
def test_a_branch_on_a_weight_is_never_run_joined():
    import torch

    def forward(m, x):
        return x - x.mean(0) if m.centres else x + 0

    with ModelPool(
        module := net(forward, centres=torch.nn.Buffer(torch.zeros(()))), max_batch_size=4
    ) as pool:
        pool.warm_up(rows())
        module.centres.data.fill_(1)
        answers, _ = joined(pool, [rows() for _ in range(4)])
        assert (torch.cat(answers).abs().max(), "values of a weight" in reasons(pool)) == (0, True)
