"""How the process pool, Celery and gunicorn take, release and fail the GPU of a worker process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from threadctx._driver.devices import Device
from threadctx._errors import DriverError
from threadctx._gpus import claiming, health
from threadctx._gpus.claiming import Claim
from threadctx._gpus.loads import by_load
from threadctx._locks import ForkSafeLock


class WorkerGpus:
    """A new worker gets the GPU that has the fewest of these workers, and then the fewest claims.

    With `across_host` those two change places.
    """

    def __init__(self, gpus: Sequence[Device], *, across_host: bool = False) -> None:
        self.gpus, self._shares, self._across_host = gpus, Counter(gpus), across_host
        self._claims: set[Claim] = set()
        self._lock = ForkSafeLock()

    def take(self, size: int, held: Iterable[object] | None = None) -> Claim | None:
        """For one of `size` workers. `held` has the GPUs of the others, if they hold no claim here.

        Returns None if the places that are left belong to GPUs that are set aside. Those stay
        empty: a worker cannot move back, and a healthy GPU may have no room for two.
        """
        with self._lock:
            workers = Counter((claim.gpu for claim in self._claims) if held is None else held)
            failing = [gpu for gpu in self._shares if health.wait_for(gpu.index)]
            places = (size * self._shares[gpu] // len(self.gpus) - workers[gpu] for gpu in failing)
            kept = sum(max(count, 0) for count in places)
            ready = [gpu for gpu in self.gpus if gpu not in failing]
            if not ready or (kept and size - sum(workers.values()) <= kept):
                return None
            return self._claim(ready, workers)

    def take_any(self, held: Iterable[object] = ()) -> Claim:
        """For a worker that must start although its GPU is set aside."""
        with self._lock:
            return self._claim(self.gpus, Counter(held))

    def _claim(self, gpus: Sequence[Device], workers: Counter[object]) -> Claim:
        def choose(by_claims: list[Device]) -> Device:
            has_failed = dict.fromkeys((gpu for gpu in gpus if gpu.index in health.failures), 1)
            ranked = (
                by_claims if self._across_host else by_load(Counter(by_claims), workers, has_failed)
            )
            return ranked[0]

        self._claims.add(
            claim := claiming.take(sorted(gpus, key=workers.__getitem__), None, choose)
        )
        return claim

    def release(self, claim: Claim, failure: DriverError | None = None) -> None:
        """A `failure` says that the GPU gave its worker no context."""
        with self._lock:
            self._claims.discard(claim)
            claim.release()
        if failure is not None:
            health.set_aside(claim.gpu.index, failure)

    def most_held(self, held: Iterable[object], among: Iterable[Device]) -> set[Device]:
        """Those of `among` that can lose a worker and leave the split as even as it can be."""
        workers = Counter(held)
        loads = {gpu: (workers[gpu] - 1) / self._shares[gpu] for gpu in among}
        return {gpu for gpu, load in loads.items() if load == max(loads.values())}

    def all_failing(self) -> DriverError:
        return health.all_failing(gpu.index for gpu in self.gpus)
