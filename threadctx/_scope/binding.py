"""Capturing a context and binding whole threads."""

import os
from _thread import get_native_id

from threadctx import _errors as errors
from threadctx._driver import cuda_api
from threadctx._scope import entries, scope
from threadctx._scope.scope import Binding


def capture() -> Binding:
    """A Binding for the context that this thread uses now. Initialises nothing.

    A device that a library has chosen for this thread comes first. Outside a scope, Theano's or
    pygpu's default context is used when none is current, or when libgpuarray has leaked another
    one. Raises NoContextError when there is nothing to capture.

    A pickled result means the same physical GPU in another process. A Binding for a non-primary
    context or a library's context cannot be pickled, and entering one whose context has been
    destroyed raises DriverError.

    For example:

        Thread(target=capture()(work)).start()
    """
    binding = scope.current_binding()
    if binding is None:
        raise errors.fork_error() if cuda_api.forked_late() else errors.no_context_error("capture")
    return binding


def bind_thread(target: object) -> None:
    """Bind the calling thread to a GPU until it ends or is bound again. Initialises CUDA.

    Inside a scope, the binding ends with that scope. On a thread that native code started, it lasts
    as long as Python keeps its state for the thread, and `PyGILState_Ensure` creates a new state
    for each callback.

    Under gevent or eventlet it binds all the greenlets of the thread, unless it is called in a
    monkey-patched `threading.Thread`, which it then binds alone.

    For example:

        bind_thread("cuda1")
    """
    scope.bind_until_thread_ends(scope.gpu_context(target))
    if get_native_id() == os.getpid():
        entries.unbind_first_at_exit()


def unbind_thread() -> None:
    """Undo `bind_thread`, or what this thread inherited. Harmless on an unbound thread.

    Scopes that are open keep their GPUs. Initialises nothing.

    For example:

        bind_thread("cuda1")
        work()
        unbind_thread()
    """
    scope.end_thread_binding()
