from concurrent.futures import ThreadPoolExecutor

import pytest
from support import recipes

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=[pytest.mark.torch, pytest.mark.simulated_gpus(2)]),
        pytest.param("cuda", marks=pytest.mark.real_gpu),
    ],
)
def test_each_recipe_gives_the_plain_answers(device):
    import torch

    for name in recipes.NAMES:
        pool, plain, requests = recipes.make(name, device, is_small=True)
        with pool, ThreadPoolExecutor(8) as threads, torch.no_grad():
            answers = threads.map(
                lambda x, name=name, pool=pool: recipes.answer(name, pool(x)), requests * 3
            )
            answers, right = list(answers), list(map(plain, requests)) * 3
        if name in ("generate", "stream"):
            assert answers == right
        else:
            torch.testing.assert_close(answers, right, check_device=False, rtol=1e-2, atol=1e-3)
