"""examples/transformers_service.py, with the real weights on the CPU."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
from support import ROOT
from support.embeddings import TEXTS, assert_close, expected

from threadctx import ReplicaPool
from threadctx.integrations.prometheus import PoolCollector

pytestmark = pytest.mark.torch
LONG = "It is longer than the model takes. " * 80


@pytest.fixture(scope="module")
def service():
    from fastapi.testclient import TestClient
    from prometheus_client import REGISTRY

    with mock.patch.object(REGISTRY, "register", wraps=REGISTRY.register) as register:
        names = runpy.run_path(str(ROOT / "examples" / "transformers_service.py"))
    service = SimpleNamespace(**names)
    with service.embedder, service.reranker, TestClient(service.app) as service.client:
        yield service
    REGISTRY.unregister(*register.call_args.args)  # xdist may come back to this module


def post(service, path, body):
    response = service.client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_requests_from_several_threads_get_the_vectors_of_sentence_transformers(service):
    requests = [TEXTS, TEXTS[:1], TEXTS[5:8], ["", LONG], *([text] for text in TEXTS[::40])]
    assert len(TEXTS) == 256
    before = service.embedder.stats()
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda texts: post(service, "/embed", texts), requests))
    for texts, vectors in zip(requests, answers):
        assert_close(vectors, expected(texts))
    after = service.embedder.stats()
    assert after["calls"] - before["calls"] == sum(map(len, requests))
    assert after["batches"] - before["batches"] < len(TEXTS) / 4


def test_reranking_gives_the_scores_of_the_plain_model(service):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(service.RERANKER)
    tokenizer = AutoTokenizer.from_pretrained(service.RERANKER)
    query, texts = "Who paints boats?", [*TEXTS[::37], LONG]
    pairs = [
        tokenizer(query, text, truncation=True, max_length=service.LONGEST, return_tensors="pt")
        for text in texts
    ]
    with torch.no_grad():
        scores = [model(**pair).logits.item() for pair in pairs]
    assert_close(post(service, "/rerank", {"query": query, "texts": texts}), scores)
    assert_close(post(service, "/rerank", {"query": query, "texts": texts[:1]}), scores[:1])


def test_too_few_or_too_many_texts_are_refused(service):
    for texts in ([], ["A text"] * 257):
        assert service.client.post("/embed", json=texts).status_code == 422
        body = {"query": "A question", "texts": texts}
        assert service.client.post("/rerank", json=body).status_code == 422


def test_the_metrics_agree_with_stats(service):
    from prometheus_client.parser import text_string_to_metric_families

    post(service, "/embed", TEXTS[:20])
    post(service, "/rerank", {"query": "A question", "texts": TEXTS[:3]})
    with pytest.raises(ValueError, match="text input"):
        service.embedder(None)
    families = list(text_string_to_metric_families(service.client.get("/metrics").text))
    kinds = {family.name.removeprefix("threadctx_pool_"): family.type for family in families}

    def samples(name, pool):
        every = (sample for family in families for sample in family.samples)
        named = (sample for sample in every if sample.name == f"threadctx_pool_{name}")
        return [sample for sample in named if sample.labels["pool"] == pool]

    def value(name, pool):
        (sample,) = samples(name, pool)
        return sample.value

    assert value("errors_total", "embed") > value("errors_total", "rerank")
    for pool, stats in [("embed", service.embedder.stats()), ("rerank", service.reranker.stats())]:
        assert stats["calls"] >= 3
        for name in ("calls", "batches", "errors", "rejected", "replayed"):
            assert (kinds[name], value(f"{name}_total", pool)) == ("counter", stats.get(name, 0))
        assert (kinds["waiting"], value("waiting", pool)) == ("gauge", stats["waiting"])
        for name, label, key in [
            ("device_calls", "gpu", "devices"),
            ("not_batched", "reason", "not_batched_because"),
            ("not_replayed", "reason", "not_replayed_because"),
        ]:
            found = {each.labels[label]: each.value for each in samples(f"{name}_total", pool)}
            assert found == {str(part): count for part, count in stats.get(key, {}).items()}
        for name, count, total in [
            ("batch_size", "batches", "calls"),
            ("queue_seconds", "calls", "queue_seconds"),
            ("run_seconds", "batches", "run_seconds"),
        ]:
            assert kinds[name] == "histogram"
            assert value(f"{name}_count", pool) == stats[count]
            assert value(f"{name}_sum", pool) == pytest.approx(stats[total])
            buckets = samples(f"{name}_bucket", pool)
            bounds = [float(bucket.labels["le"]) for bucket in buckets]
            counts = [bucket.value for bucket in buckets]
            assert (bounds, counts) == (sorted(set(bounds)), sorted(counts))
            assert (buckets[-1].labels["le"], counts[-1]) == ("+Inf", stats[count])
            # Each value lies between its bucket's bound and the one before, so the sum must too.
            sizes = [high - low for low, high in zip([0, *counts], counts)]
            least = sum(size * bound for size, bound in zip(sizes, [0, *bounds]))
            most = sum(size * bound for size, bound in zip(sizes, bounds) if size)
            assert least <= stats[total] <= most


def test_the_collector_takes_only_pools_by_name():
    with ReplicaPool(lambda: abs) as pool:
        for keywords in ({}, {"embed": abs}, {"embed": pool, "rerank": None}):
            with pytest.raises(TypeError, match="takes serving pools by name"):
                PoolCollector(**keywords)
        with pytest.raises(TypeError, match="positional"):
            PoolCollector(pool)
