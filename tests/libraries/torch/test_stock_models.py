"""Stock models give their own answers through the pool, and most are batched and replayed."""

import pytest
from support.stock_models import make
from support.torch_models import joined

from threadctx.integrations.torch import ModelPool

pytestmark = pytest.mark.filterwarnings("ignore")

COMMON = (
    "bert roberta mpnet deberta-v2 distilbert modernbert",
    "gpt2 llama qwen3 t5 classifier:llama",
    "vit clip_vision_model dinov2 swin convnext resnet wav2vec2",
)
ON_A_GPU = (
    "vision:resnet50 vision:mobilenet_v3_large",
    "vision:efficientnet_b0 vision:convnext_tiny",
    "vision:vit_b_16 vision:swin_t timm:vit_small_patch16_224 clip_vision_model wav2vec2",
    "bert roberta deberta-v2 distilbert modernbert gpt2 llama t5",
)
MORE = (
    "xlm-roberta albert electra ernie gpt_neox opt clip_text_model lora:bert lora:llama",
    "qwen2 qwen3 mistral phi3 gemma2 classifier:llama classifier:bert",
    "vit dinov2 siglip_vision_model beit hubert swin",
    "vision:densenet121 vision:regnet_y_400mf vision:shufflenet_v2_x0_5 timm:mobilevit_xxs",
)
REFUSED = (
    "detection:fasterrcnn_mobilenet_v3_large_320_fpn,padded encoder,mpnet,mixtral,bloom,roformer"
)


def serve(name, device, dtype="float32", head=None):
    """Checks the answers. Returns why its calls are not batched or replayed, or None."""
    import torch

    from threadctx._libraries.torch.trees import Tree

    class WithHead(torch.nn.Module):
        def forward(self, **inputs):
            first = Tree(self.model(**inputs), True).leaves[0]
            return first, first.argmax(-1), first.topk(2).indices

    def sample():
        return {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs().items()}

    torch.manual_seed(0)
    (model, inputs), dtype = make(name), getattr(torch, dtype)
    for weight in model.requires_grad_(False).parameters():
        if not weight.any():
            weight.normal_(0, 0.02)
    if head:
        model, inner = WithHead(), model
        model.model = inner
    model.to(device, dtype).eval()
    with ModelPool(model, 1, replay=True, max_batch_size=2) as pool:
        pool.warm_up(**sample())
        calls, before = [sample() for _ in range(4)], pool.stats()
        answers, alone = joined(pool, calls)
        stats = pool.stats()
    for got, call in zip(answers, calls):
        right = model(**{key: x.to(device) for key, x in call.items()})
        pairs = list(zip(Tree(got, True).leaves, Tree(right, True).leaves, strict=True))
        assert (type(got), bool(pairs)) == (type(right), True)
        for ours, theirs in pairs[:1] if head else pairs:
            scale = theirs.abs().max().item() if theirs.numel() else 0
            slack = max(3e-3, 16 * torch.finfo(dtype).eps) * scale
            torch.testing.assert_close(ours, theirs.cpu(), rtol=0, atol=slack, msg=name)
    is_replayed = stats["replayed"] - before["replayed"] == 4 or device == "cpu"
    why = stats["not_batched_because"], stats["not_replayed_because"]
    return why if alone or not is_replayed else None


def refusals(names, *options):
    print(found := {name: why for name in names if (why := serve(name, *options))})
    return found


@pytest.mark.torch
@pytest.mark.parametrize("group", COMMON)
def test_common_models_are_batched(group):
    assert refusals(group.split(), "cpu") == {}


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("group", ON_A_GPU)
def test_stock_models_are_batched_and_replayed_with_a_ranking_on_top(group, dtype):
    # In float16, T5 clamps every row if any has overflowed.
    mixing = ["t5"] * (dtype == "float16" and "t5" in group.split())
    assert list(refusals(group.split(), "cuda", dtype, True)) == mixing


@pytest.mark.real_gpu
@pytest.mark.parametrize("group", MORE)
def test_more_models(group):
    assert refusals(group.split(), "cuda") == {}


@pytest.mark.real_gpu
def test_models_that_are_refused_still_give_their_answers():
    assert "padded encoder" in refusals(REFUSED.split(","), "cuda")
