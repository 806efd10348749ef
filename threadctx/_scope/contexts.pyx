"""What a binding points at: a CUDA context, found when it is first needed."""

cimport cython
from libc.stdint cimport uintptr_t

from threadctx._driver.cuda_api cimport (
    CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_INVALID_CONTEXT, CUDA_SUCCESS, CUresult, api,
    check, device_of, ensure_ready, identify, retain_primary,
)
from threadctx._scope.imports cimport imported_libraries, version

from threadctx._driver import cuda_api
from threadctx._scope import hooks

cdef dict primary_refs = {}  # device index -> ContextRef
cdef dict known_contexts = {}  # handle -> ContextRef, so that capturing again is cheap
cdef enum:
    MAX_KNOWN_CONTEXTS = 1024


cdef int check_alive(CUcontext context, unsigned long long *serial) except -1:
    cdef CUresult result = identify(context, serial)
    if result == CUDA_ERROR_INVALID_CONTEXT:  # how drivers before CUDA 12 say it
        result = CUDA_ERROR_CONTEXT_IS_DESTROYED
    return check(result, "cuCtxGetId")


@cython.final
cdef class ContextRef:
    """`index` is -1 when there is nothing to bind. `owner` is the library object, if any, that
    the context came from. `spelling` is text that means the same GPU in another process.

    With `locate`, this stands for the ContextRef that `locate(may_initialize)` returns.
    `on_cpu` pairs adapters with their libraries' choices of the CPU, which come before the GPU.
    """

    def __init__(self, spelling=None, locate=None):
        self.index, self.spelling, self.locate, self.plans = -1, spelling, locate, {}
        self.last_hooks = self.on_cpu = ()
        self.variants = {}

    def with_on_cpu(self, tuple on_cpu):
        """The same context, for a thread on which some libraries have chosen the CPU."""
        cdef ContextRef ref = self.variants.get(on_cpu)
        if ref is None:
            ref = ContextRef(self.spelling)
            ref.context, ref.serial, ref.owner = self.context, self.serial, self.owner
            ref.index, ref.primary, ref.on_cpu, ref.plain = self.index, self.primary, on_cpu, self
            ref = self.variants.setdefault(on_cpu, ref)
        return ref

    def peek(self):
        """The ContextRef that this stands for. Initialises nothing."""
        if self.locate is None:
            return self
        # The answer is not cached: a forked child may number its GPUs differently.
        return self.located if self.located is not None else self.locate(False)

    @property
    def handle(self):
        return <uintptr_t>self.activate().context or None

    @property
    def known_handle(self):
        """The context that this has had, which may have been destroyed; or 0."""
        return <uintptr_t>self.context

    cdef ContextRef activate(self):
        """The ContextRef that this stands for, with a context that is safe to push."""
        cdef unsigned long long serial
        if self.locate is not None:
            if self.located is None:
                located = self.locate(True)
                with cython.critical_section(self):
                    if self.located is None:
                        self.located = located
            return self.located.activate()
        if self.index < 0:
            return self
        if not api.ready:
            ensure_ready()
        if self.primary:
            if self.context == NULL or identify(self.context, &serial) != CUDA_SUCCESS:
                self.context = retain_primary(self.index)
        else:
            check_alive(self.context, &serial)
            if serial != self.serial:
                check(CUDA_ERROR_CONTEXT_IS_DESTROYED, "cuCtxGetId")
        return self

    cdef tuple library_hooks(self):
        cdef unsigned long long now = version()
        if self.hooks_at == now:
            return self.last_hooks
        libraries = imported_libraries()
        found = self.plans.get(libraries)
        if found is None:
            found, complete = hooks.library_hooks_for(self)
            if not complete or now != version():
                return <tuple>found
            # Plans are never dropped, so free threads may read `last_hooks` with no lock.
            found = self.plans.setdefault(libraries, found)
        with cython.critical_section(self):
            self.last_hooks, self.hooks_at = found, now
        return <tuple>found


def for_device(index):
    """The primary context of a GPU. Initialises nothing."""
    cdef ContextRef ref = primary_refs.get(index)
    if ref is None:
        ref = ContextRef(f"cuda{index}")
        ref.index, ref.primary = index, True
        ref = primary_refs.setdefault(index, ref)
    return ref


def for_context(uintptr_t handle, owner=None):
    """A context that exists, on behalf of a library's `owner` object if there is one."""
    ensure_ready()
    cdef ContextRef plain = ref_of(<CUcontext>handle)
    if owner is None:
        return plain
    cdef ContextRef ref = ContextRef()
    ref.context, ref.serial, ref.owner = <CUcontext>handle, plain.serial, owner
    ref.index, ref.primary = plain.index, plain.primary
    return ref


cdef ContextRef ref_of(CUcontext context):
    cdef unsigned long long serial
    check_alive(context, &serial)
    cdef ContextRef ref = known_contexts.get(<uintptr_t>context)
    # Without serial numbers, a private context's address may have passed to another GPU's.
    if ref is not None and (ref.primary or 0 != serial == ref.serial):
        return ref
    device = device_of(context)
    if cuda_api.primary_is_active(device) and retain_primary(device) == context:
        ref = for_device(device)
    else:
        ref = ContextRef()
        ref.context, ref.serial, ref.index = context, serial, device
    if len(known_contexts) >= MAX_KNOWN_CONTEXTS:
        known_contexts.clear()
    known_contexts[<uintptr_t>context] = ref
    return ref
