"""Starting Theano's GPU late, and calling its functions from many threads.

Importing this module does not import Theano.

These details add to the guide to Theano and Keras 2:

- A pool also takes what `keras.backend.function` returns. It refuses ops that hide compiled
  functions in collections. Its results never alias a buffer that a later call reuses, even with
  `borrow=True`. Two random streams with the same seed draw the same numbers within a copy.
- If a GPU lacks the memory for a pool, the error names it and the pool frees what it took.
- `private_streams` does nothing on the CPU or on OpenCL. The operations of an OpenCL context run
  one at a time, and binding to one does nothing.
- ThreadCtxError is also raised for an op that calls its own pool when no copy can come free, and
  for a call on an event loop whose other task is inside `updating()`.
- A recording is keyed on shapes, and on the values of the scalars and arrays of up to 256 bytes
  that the CPU reads, such as Keras's learning phase. A call in which the CPU computes with a larger
  array or a GPU result is not replayed. Replacing a weight's buffer makes the copies record again.
- A recording holds its buffers until it is dropped, an ordinary call runs out of memory, or the
  pool is closed. Each drop doubles the number of calls before the next recording, up to 256. If
  recording fails, the call still gets its result.
- From CUDA 12, a recording's kernels of up to 128 blocks have the highest priority.
"""

import sys

from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.pool.function_pool import FunctionPool
from threadctx._libraries.theano.startup import use

__all__ = ["FunctionPool", "compile_lock", "use"]

FunctionPool.__module__ = use.__module__ = __name__
# Version 0.1.0's pickles name these two modules.
sys.modules[f"{__name__}._pool"] = sys.modules[f"{__name__}._startup"] = sys.modules[__name__]
