"""Calls of unlike lengths, items that are preprocessed in batches, and large requests."""

import asyncio
import random
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import program
from support.served import held
from support.stock_models import make
from support.torch_models import devices, joined, net, reasons, rows

from threadctx import PoolFullError, ThreadCtxError
from threadctx.integrations.torch import ModelPool


def embedder(device, name="bert"):
    def forward(m, **tokens):
        states = m.encoder(**tokens).last_hidden_state
        return {"mean": (states * tokens["attention_mask"][..., None]).sum(1), "each": states}

    return net(forward, device, encoder=make(name)[0]).requires_grad_(False)


def tokenize(texts):
    ids = [[int(word) for word in text.split()] for text in texts]
    return {"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]}


def alone(module, text, device):
    import torch

    tokens = {name: torch.tensor(each, device=device) for name, each in tokenize([text]).items()}
    return {name: each[0].cpu() for name, each in module(**tokens).items()}


@devices
def test_mixed_lengths_bad_items_and_large_requests_from_32_threads(device):
    import torch

    module, chance = embedder(device), random.Random(0)
    texts = [
        " ".join(map(str, chance.choices(range(5, 900), k=1 + n * n // 20))) for n in range(40)
    ]
    right = {text: alone(module, text, device) for text in texts}

    def ask(seed):
        chance = random.Random(seed)
        for _ in range(3 if device == "cpu" else 100):
            own = chance.choices(texts, k=chance.choice([1, 1, 1, 3, 20]))
            if (way := chance.random()) < 0.15:
                bad, kind = chance.choice([("5 word", ValueError), ("5 999 7", IndexError)])
                with pytest.raises(kind):
                    pool.many([*own, bad]) if way < 0.05 else pool(bad)
                continue
            ways = pool.many, pool.map, lambda own: map(pool, own[:3])
            for text, answer in zip(own, chance.choice(ways)(own)):
                torch.testing.assert_close(answer, right[text], rtol=1e-3, atol=2e-3)

    options = {"replay": True, "max_batch_size": 16, "pad": 0, "preprocess": tokenize}
    with ModelPool(module, **options) as pool, ThreadPoolExecutor(32) as threads:
        list(threads.map(ask, range(32)))
        torch.testing.assert_close(
            asyncio.run(pool.amany(texts)), [*right.values()], rtol=1e-3, atol=2e-3
        )
        print(stats := pool.stats())
    assert (stats["batches"] < 0.7 * stats["calls"], stats["replayed"] > 0) == (
        True,
        device == "cuda",
    )


@pytest.mark.torch
def test_preprocessed_requests_are_dropped_whole_and_run_inside_an_update():
    import torch

    module, texts = embedder("cpu"), [f"5 6 {n}" + " 7" * n for n in range(5, 45)]
    options = {"max_batch_size": 4, "pad": 0, "preprocess": tokenize, "queue_timeout": 0.05}
    with ModelPool(module, **options) as pool:
        with held(pool):
            for way in (pool.many, lambda texts: asyncio.run(pool.amany(texts))):
                with pytest.raises(PoolFullError):
                    way(texts)
        assert [pool.stats()[name] for name in ("rejected", "calls", "waiting")] == [80, 0, 0]
        with pool.updating():
            answers = pool.many(texts[:5])
    torch.testing.assert_close(answers, [alone(module, text, "cpu") for text in texts[:5]])


@devices
def test_padding_that_changes_an_answer_is_found_before_any_caller_gets_one(device):
    import torch

    bert = make("bert")[0].requires_grad_(False)
    for forward, sample in (
        (lambda m, x: m.bert(x).last_hidden_state[:, 0], lambda n: torch.randint(5, 99, (1, n))),
        (lambda m, x: m.layer(x).mean(1), lambda n: torch.rand(1, n, 4)),
        (lambda m, x: x.amax(1), lambda n: torch.rand(1, n, 4) - float(n < 12)),
        (lambda m, x: x[:, ::2] + 1, lambda n: torch.rand(1, n, 4)),
    ):
        module = net(forward, device, bert=bert)
        with ModelPool(module, 1, replay=True, max_batch_size=8, pad=0) as pool:
            for _ in range(5):
                xs = [sample(n) for n in (14, 3, 9, 9, 12)]
                for answer, x in zip(joined(pool, xs)[0], xs):
                    torch.testing.assert_close(
                        answer, module(x.to(device)).cpu(), rtol=1e-4, atol=1e-4
                    )
            assert "padding changes its answer" in reasons(pool)


@devices
def test_padding_never_passes_the_longest_input_and_takes_a_value_for_each_keyword(device):
    import torch

    def forward(m, ids, mask):
        assert ids.shape[1] <= 21
        return ((ids != 1) * ids).sum(1) + mask.sum(1)

    with ModelPool(net(forward, device), 1, replay=True, max_batch_size=8, pad={"ids": 1}) as pool:
        calls = [
            {"ids": torch.full((1, n), 2), "mask": torch.ones(1, n).long()} for n in (21, 17, 19)
        ]
        pool.warm_up(**calls[0])
        answers, alone = joined(pool, calls)
        assert (torch.cat(answers).tolist(), alone) == ([63, 51, 57], 0), pool.stats()


@devices
def test_preprocess_takes_arrays_and_tensors_and_reports_misuse(device):
    import torch

    module = net(device=device).requires_grad_(False)
    right = module(torch.full([4], 2.0, device=device)).cpu()
    for preprocess in (
        lambda items: [np.full(4, n, "float32") for n in items],
        lambda items: torch.tensor(items)[:, None].repeat(1, 4).float(),
        lambda items: {"x": [[float(n)] * 4 for n in items]},
    ):
        with ModelPool(module, replay=True, max_batch_size=4, preprocess=preprocess) as pool:
            pool.warm_up(1)
            torch.testing.assert_close([pool(2), pool.many([1, 2, 3])[1]], [right] * 2)
    with ModelPool(module, preprocess=lambda items: []) as pool:
        with pytest.raises(ThreadCtxError, match="an entry for each item"):
            pool(1)
        with pytest.raises(TypeError, match="one item"):
            pool(1, 2)
    for options in ({"pad": True}, {"pad": "0"}, {"preprocess": 3}):
        with pytest.raises(TypeError, match=next(iter(options))):
            ModelPool(module, **options)


@devices
def test_map_takes_keywords_and_a_tokenizers_output(device):
    import torch

    module, texts = embedder(device), ["5 6 7", "8", "9 10"]
    right = [alone(module, text, device)["mean"] for text in texts]
    each = [{k: torch.tensor(v) for k, v in tokenize([text]).items()} for text in texts]
    with ModelPool(module, max_batch_size=4, pad=0) as pool:
        whole = [answer["mean"] for answer in pool.map(tokenize(texts), return_dict=True)]
        apart = [answer["mean"][0] for answer in pool.map(map(UserDict, each))]
    torch.testing.assert_close([whole, apart], [right] * 2, rtol=1e-3, atol=1e-3)


@devices
def test_a_large_call_is_split_only_if_its_rows_are_independent(device):
    import torch

    def limited(m, x):
        if len(x) > 8:
            raise torch.OutOfMemoryError
        return {"y": m.layer(x)}

    for forward in (limited, lambda m, x: {"y": x - x.mean(0)}):
        with ModelPool(module := net(forward, device), replay=True, max_batch_size=8) as pool:
            for x in (rows(n) for n in (20, 17, 20, 20)):
                right = module.layer(x.to(device)).cpu() if forward is limited else x - x.mean(0)
                torch.testing.assert_close(pool(x)["y"], right)


@devices
def test_another_method_is_served(device):
    import torch

    module = net(device=device)
    type(module).twice = lambda self, x: 2 * self.layer(x)
    with ModelPool(module.twice, replay=True, max_batch_size=4) as pool:
        pool.warm_up(rows())
        answers, alone = joined(pool, xs := [rows() for _ in range(4)])
    torch.testing.assert_close(answers, [module.twice(x.to(device)).cpu() for x in xs])
    assert alone == 0


@devices
def test_an_index_out_of_range_fails_only_its_own_call(device):
    import torch

    def forward(m, x):
        places = torch.arange(x.shape[1], device=x.device)
        return m.words(x[:, :, 0]) + m.tags(x[..., 1].int()) + m.places(places)

    tables = {"words": 100, "tags": 5, "places": 8}
    module = net(forward, device, **{name: torch.nn.Embedding(n, 4) for name, n in tables.items()})
    good = torch.tensor([[[99, 4], [0, 0]]])
    bad = [good + torch.tensor(step) for step in ([1, 0], [0, 1], [-1, 0])]
    with ModelPool(module, 1, replay=True, max_batch_size=8) as pool:
        for x in (bad[0], good.repeat(1, 5, 1)) * 2:  # the first call too, and one that is too long
            with pytest.raises(IndexError, match="out of range"):
                pool(x)
            pool.warm_up(good)
        assert joined(pool, [good] * 8)[1] == 0
        for home in {"cpu", device}:
            futures = [pool.submit(x.to(home)) for x in [good, *bad, good] * 4]
            errors = [type(future.exception()) for future in futures]
            assert errors == [type(None), *[IndexError] * 3, type(None)] * 4


@devices
def test_it_needs_no_numpy(device):
    source = f"""
        import sys, warnings
        sys.modules["numpy"] = None
        warnings.simplefilter("ignore")
        import torch
        from threadctx.integrations.torch import ModelPool
        with ModelPool(torch.nn.Linear(4, 2).to("{device}"), replay=True, max_batch_size=2) as pool:
            pool.warm_up(torch.rand(1, 4))
            print(*pool(torch.rand(1, 4)).shape, pool.stats()["replayed"])
    """
    assert program(source).stdout.split() == ["1", "2", str(int(device == "cuda"))]
