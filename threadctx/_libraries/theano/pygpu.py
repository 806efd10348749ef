"""pygpu's contexts work from one thread only, until they are shared."""

from __future__ import annotations

from typing import Any

from threadctx._driver import cuda_api
from threadctx._libraries.theano import graphs, native, sharing
from threadctx._patching.patches import is_supported
from threadctx._scope import entries, registry
from threadctx._scope.adapter import Adapter
from threadctx._scope.contexts import ContextRef


class PygpuAdapter(Adapter):
    follows_context = True

    def as_target(self, thing: Any) -> ContextRef | None:
        if not isinstance(thing, self.library.gpuarray.GpuContext):
            return None
        if not graphs.is_cuda(thing):  # its scope will be empty, and ask no adapter for a hook
            registry.prepare()
            sharing.share(thing)
        return sharing.ref_for(thing)

    def prepare(self) -> None:
        sharing.share_all()

    def scope_for(self, binding: Any) -> None:
        if isinstance(owner := binding._ref.owner, self.library.gpuarray.GpuContext):
            sharing.share(owner)  # a reference to pygpu's own init() may have made it

    def describe(self) -> str:
        default = self.library.get_default_context()
        return sharing.describe(default) if default else "no default context"

    def current_streams(self) -> list[int]:
        contexts = {*graphs.contexts().values(), self.library.get_default_context()} - {None}
        on_cuda = filter(graphs.is_cuda, contexts if is_supported("pygpu") else ())
        return [stream for each in on_cuda for stream in native.streams(each.ptr) if stream]

    def current_device(self) -> ContextRef | None:
        if entries.is_bound():
            return None
        default = graphs.contexts().get(None) or self.library.get_default_context()
        if default is None:
            return None
        if (handle := cuda_api.current_context()) is not None:
            registry.prepare()
            if handle not in sharing.leaked_handles:
                return None
        return sharing.ref_for(default) if graphs.is_cuda(default) else None
