"""Bindings: making one, and entering it for a `with` block or for the life of a thread."""

cimport cython
from cpython.exc cimport PyErr_WarnEx
from cpython.object cimport PyObject, PyTypeObject
from cpython.type cimport PyType_Modified
from libc.stdint cimport uintptr_t

from threadctx._scope.tokens cimport (
    ScopeToken, current_task, get_token, is_carrying, set_token, tc_in_generator,
)
from threadctx._driver.cuda_api cimport CUcontext, ensure_ready, peek, pop, push
from threadctx._scope.entries cimport (
    ABANDONED, BLOCK, BOUND_INSIDE, CALL, COPIED, INHERITED, THREAD, LEFT_OPEN, UNBALANCED, Entry,
    Kind, ThreadState, carry, close_through, in_green_thread, is_ours, open_entry, task_is_followed,
    thread_state, top_entry,
)
from threadctx._scope.contexts cimport ContextRef, ref_of
from threadctx._scope.imports cimport imported_libraries, version

from threadctx._driver import cuda_api
from threadctx import _errors as errors
from threadctx._scope import hooks

cdef extern from *:
    """
    #define tc_type_dict(type) (((PyTypeObject *)(type))->tp_dict)
    #define TC_WITH_CAN_SKIP_EXIT (PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030E0000)
    """
    void *tc_type_dict(object)
    const bint TC_WITH_CAN_SKIP_EXIT
    PyObject *PyEval_GetGlobals()

cdef frozenset POOL_MODULES = hooks.POOL_MODULES
# The last globals that were not a pool's. Only an import could put a pool's at that address.
cdef PyObject *plain_globals = NULL
cdef unsigned long long plain_at = 0
cdef dict parsed = {}  # exact str or int -> ContextRef
cdef enum:
    MAX_PARSED = 1024


@cython.final
cdef class Signatures:
    """The signatures of Binding and of calling one, which `inspect` cannot read itself."""

    def __get__(self, binding, kind):
        from inspect import Parameter, Signature

        names = [] if binding is None else ["function"]
        return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


@cython.final
@cython.freelist(16)
cdef class Binding:
    """A GPU context to run code in: a context manager, for `async with` too, and a decorator.

    Get one from `gpu_context()` or `capture()`. It is immutable and re-entrant, and threads may
    share it. Entering it initialises CUDA; making it and decorating with it do not.

    For example:

        @gpu_context("cuda1")
        def work(): ...
    """

    __signature__ = Signatures()

    def __init__(self):
        raise TypeError("Get a Binding from gpu_context(target) or capture().")

    @property
    def device(self):
        """The GPU's number, or None if this binds nothing. Initialises nothing."""
        index = self._ref.peek().index
        return index if index >= 0 else None

    @property
    def handle(self):
        """The CUDA context as an integer, or None if this binds nothing. Initialises CUDA."""
        return self._ref.handle

    def __enter__(self):
        if tc_in_generator() and not task_is_followed():
            hooks.follow_running_coroutine(False)
        cdef Entry entry = open_block(self)
        if TC_WITH_CAN_SKIP_EXIT:
            give_to_next_exit(entry)
        return self

    def __exit__(self, kind, error, traceback, /):
        leave_block(self, kind)

    async def __aenter__(self):
        if not task_is_followed():
            hooks.follow_running_coroutine(True)
        open_block(self)
        return self

    async def __aexit__(self, kind, error, traceback):
        self.__exit__(kind, error, traceback)

    def __call__(self, function=None):
        if is_called_by_pool() and hooks.bind_if_initializer(self, self):
            return None
        return hooks.decorate(self, function)

    def __reduce__(self):
        if self._ref.spelling is None:
            raise TypeError(
                f"{self!r} cannot be pickled: a context belongs to one process. "
                "Pass the GPU's name, such as 'cuda0', instead."
            )
        if self.is_captured and self._ref.primary:  # its number may mean another GPU elsewhere
            return gpu_context, (cuda_api.query_devices()[self._ref.index][2],)
        return gpu_context, (self._ref.spelling,)

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self

    def __repr__(self):
        cdef ContextRef ref = self._ref
        if ref.spelling is not None:
            return f"<Binding {ref.spelling}>"
        if ref.index < 0:
            return "<Binding of nothing>"
        return f"<Binding cuda{ref.index}, context {<uintptr_t>ref.context:#x}>"


cdef inline bint is_called_by_pool() except -1:
    global plain_globals, plain_at
    cdef PyObject *names = PyEval_GetGlobals()
    if names == NULL or (names == plain_globals and plain_at == version()):
        return False
    if (<dict>names).get("__name__") in POOL_MODULES:
        return True
    plain_globals, plain_at = names, version()
    return False


cdef Entry open_block(Binding binding):
    cdef Entry entry = open_entry(binding, binding._ref, BLOCK)
    entry.stray_exits = binding.stray_exits
    return entry


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Exit:
    """The `__exit__` of one `with` statement, on Pythons that skip it if a signal handler raises
    at the wrong moment. They then drop it, which closes the block.
    """

    cdef Binding binding
    cdef Entry entry
    cdef ThreadState state

    @property
    def __wrapped__(self):  # for inspect.signature
        return exit_method.plain.__get__(self.binding)

    def __call__(self, kind, error, traceback, /):
        self.entry = None
        leave_block(self.binding, kind)

    def __dealloc__(self):
        if self.state is not None and self.state.next_exit == <void *>self:
            self.state.next_exit = NULL
        if self.entry is not None and self.entry is top_entry():
            leave(self.entry, True)


@cython.final
cdef class ExitMethod:
    cdef object plain

    def __get__(self, binding, kind):
        if binding is None:
            return self.plain
        cdef Exit method = Exit.__new__(Exit)
        method.binding, method.state = binding, thread_state()
        method.state.next_exit = <void *>method  # `with` calls __enter__ next
        return method


cdef int give_to_next_exit(Entry entry) except -1:
    cdef ThreadState state = thread_state()
    if state.next_exit != NULL and (<Exit>state.next_exit).binding is entry.binding:
        (<Exit>state.next_exit).entry, state.next_exit = entry, NULL
    return 0


cdef ExitMethod exit_method = ExitMethod()
if TC_WITH_CAN_SKIP_EXIT:
    exit_method.plain = (<dict>tc_type_dict(Binding))["__exit__"]
    (<dict>tc_type_dict(Binding))["__exit__"] = exit_method
    PyType_Modified(Binding)
(<PyTypeObject *>Binding).tp_name = "threadctx.Binding"  # where its __module__ comes from


cpdef Binding binding_of(ContextRef ref):
    # Each Binding is a new object, because a `with` block finds its entry by that identity.
    cdef Binding binding = Binding.__new__(Binding)
    binding._ref = ref
    return binding


cdef int warn(str message, bint body_raised) except -1:
    try:
        PyErr_WarnEx(errors.StackRepairedWarning, message.encode(), 1)
    except errors.StackRepairedWarning:
        if not body_raised:
            raise
    return 0


cdef int report(int faults, bint body_raised) except -1:
    if faults & UNBALANCED:
        warn(errors.UNBALANCED, body_raised)
    if faults & LEFT_OPEN:
        warn(errors.LEFT_OPEN, body_raised)
    if faults & BOUND_INSIDE:
        warn(errors.BOUND_INSIDE, body_raised)
    return 0


cdef int leave(Entry entry, bint body_raised) except -1:
    cdef int faults
    try:
        faults = close_through(entry)
    except Exception:
        if body_raised:
            return 0  # the first error wins
        raise
    return report(faults, body_raised) if faults else 0


cdef Entry find_block(Binding binding, Entry entry):
    """The innermost entry of `binding`, preferring those that the running task made."""
    cdef Entry innermost = None
    while entry is not None:
        if entry.binding is binding and entry.kind == BLOCK:
            if entry.task == current_task():
                return entry
            if innermost is None:
                innermost = entry
        entry = entry.below
    return innermost


cdef bint leave_inherited_block(Binding binding, bint body_raised) except -1:
    """Leaves a block that was entered in an earlier Context, such as a notebook's last cell."""
    cdef ScopeToken token = get_token()
    cdef Entry top = top_entry()
    if token is None or token.binding is not binding:
        return False
    set_token(token.below)
    if top is not None and top.kind == COPIED:
        leave(top, body_raised)
    if token.below is not None and token.below.ref is not None:
        try:
            open_entry(None, token.below.ref, COPIED)
        except Exception:
            if not body_raised:
                raise
    return True


cdef int leave_block(Binding binding, object error_kind) except -1:
    cdef bint body_raised = error_kind is not None
    cdef Entry above = top_entry()
    cdef Entry entry = find_block(binding, above)
    # The collector closes a dropped generator in whichever task happens to be running.
    if (entry is None or above.kind == COPIED) and error_kind is not GeneratorExit:
        if leave_inherited_block(binding, body_raised) and entry is None:
            binding.stray_exits += 1
            return 0
        above = top_entry()
    if entry is None:
        # A block that is open now may never get its exit, and must not hold up those around it.
        binding.stray_exits += 1
        message = errors.NOT_ENTERED_HERE
    else:
        while above is not entry and not (
            above.kind == CALL
            or above.kind == BLOCK and above.stray_exits == (<Binding>above.binding).stray_exits
        ):
            above = above.below
        if above is entry:
            return leave(entry, body_raised)
        entry.kind = ABANDONED  # the scopes above it keep their GPUs
        message = errors.OUT_OF_ORDER
    if body_raised:
        return warn(message, True)
    raise errors.ScopeError(message)


def gpu_context(target):
    """A Binding for a GPU: `with gpu_context("cuda0"): ...`. Initialises nothing.

    `target` is a name or number, a UUID, a PCI bus id, a Theano context name, "cpu", a handle
    from `threadctx.driver`, or a device or context of threadctx or of a library with an adapter.

    For example:

        with gpu_context("cuda1"):
            model.to("cuda")
    """
    if is_called_by_pool():
        hooks.bind_if_initializer(gpu_context, target)
    if type(target) is not str and type(target) is not int:
        return target if type(target) is Binding else binding_of(hooks.parse_target(target))
    ref = parsed.get(target)
    if ref is None:
        ref = hooks.parse_target(target)
        if len(parsed) < MAX_PARSED:
            parsed[target] = ref
    return binding_of(<ContextRef>ref)


def current_binding():
    """A Binding for what this thread uses now, or None."""
    cdef ContextRef ref = current_ref()
    if ref is None:
        return None
    cdef Binding binding = binding_of(ref)
    binding.is_captured = True
    return binding


cdef ContextRef current_ref():
    if not imported_libraries():
        return drivers_ref()
    return hooks.captured_context()


cpdef ContextRef drivers_ref():
    """What is current for the driver, whatever the libraries have chosen."""
    cdef CUcontext context = peek()
    cdef Entry top = top_entry()
    if top is not None and top.ref.context == context:
        return top.ref if top.ref.plain is None else top.ref.plain
    if context == NULL:
        return None
    ensure_ready()
    return ref_of(context)


cdef inline bint binds_thread(Entry entry) noexcept:
    return entry is not None and (entry.kind == THREAD or entry.kind == INHERITED)


cdef int open_for_thread(Kind kind, Binding binding, ContextRef ref) except -1:
    cdef Entry below = top_entry()
    cdef bint shared = (below is None or below.shared) and not in_green_thread()
    cdef Entry entry = open_entry(binding, ref, kind)
    entry.shared = shared
    return carry(entry) if not shared and is_carrying() else 0


cdef bint owns_top_slot(Entry entry) except -1:
    """Whether the top of the driver's stack is this entry's slot, which cudaSetDevice may have
    overwritten. It is not if other code has pushed a context.
    """
    cdef CUcontext top = peek()
    if top == entry.ref.context or top == NULL or entry.ref.context == NULL:
        return top == entry.ref.context
    pop()
    cdef bint is_next_to_previous = peek() == entry.previous
    push(top)
    return is_next_to_previous


cpdef bind_until_thread_ends(Binding binding, bint inherited=False):
    cdef Kind kind = INHERITED if inherited else THREAD
    cdef Entry top = top_entry()
    cdef bint has_context = binding._ref.activate().context != NULL
    # Replace the last one, so that binding for each request does not grow the stack.
    if not binds_thread(top) or not is_ours(top) or not owns_top_slot(top):
        open_for_thread(kind, binding, binding._ref)
    elif not has_context and top.ref.context != NULL:
        top.kind = kind
    else:
        close_through(top)
        try:
            open_for_thread(kind, binding, binding._ref)
        except BaseException:
            open_for_thread(top.kind, top.binding, top.ref)
            raise


def end_thread_binding():
    """Undo the latest bind_until_thread_ends. Under open scopes, it goes when they have."""
    cdef Entry top = top_entry()
    cdef Entry entry = top
    while entry is not None and not binds_thread(entry):
        entry = entry.below
    while binds_thread(entry) and is_ours(entry):
        entry.kind, entry = ABANDONED, entry.below
    if top is not None and top.kind == ABANDONED:
        leave(top, False)
