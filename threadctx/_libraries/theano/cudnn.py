"""Makes Theano, which knows cuDNN up to version 7, find and use versions 8 and 9."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from threadctx._driver import cuda_api
from threadctx._errors import NoDriverError
from threadctx._libraries.theano import native
from threadctx._libraries.theano.cuda_libraries import in_nvidia_packages
from threadctx._libraries.theano.graphs import contexts
from threadctx._patching.import_hook import around_import
from threadctx._patching.patches import patch, wrap

_NOT_FOUND = (
    "cuDNN was not found. Run `pip install nvidia-cudnn-cu12` (or -cu13, as your CUDA is), or set "
    "the flag dnn.base_path."
)
_NO_CUDA_HEADERS = (
    "cuDNN needs CUDA's headers. Set CUDA_HOME to the toolkit, or run "
    "`pip install nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12`."
)
_TOO_LATE = (
    "Theano looked for cuDNN before threadctx could point it at NVIDIA's package, and will not use "
    "it. Call use() before Theano is imported."
)


@cache
def find_for_theano() -> None:
    """Theano looks for cuDNN once, as its GPU back end is imported."""
    dnn = sys.modules.get("theano.gpuarray.dnn")
    if dnn is None:
        around_import("theano.gpuarray.dnn", _import_with_cudnn)
    elif _is_wanted() and not dnn.dnn_present() and _packaged_library():
        warnings.warn(_TOO_LATE, RuntimeWarning, stacklevel=3)


def _is_wanted() -> bool:
    return bool(sys.modules["theano"].config.dnn.enabled != "False")


def _import_with_cudnn(execute: Callable[[], None]) -> None:
    config = sys.modules["theano"].config
    library = _packaged_library()
    if _is_wanted() and library and not (config.dnn.include_path or config.dnn.library_path):
        with suppress(OSError, NoDriverError):  # Theano then says that it has no cuDNN
            if not cuda_api.describe_driver()[1]:  # it cannot start on the simulator
                _point_at_package(config, library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your cuDNN version is more recent")
        execute()
    present = sys.modules["theano.gpuarray.dnn"].dnn_present
    # Theano prints this as it starts a GPU, and raises it with dnn.enabled=True.
    if not present.avail and "No such file" in (present.msg or ""):
        present.msg = _NOT_FOUND if "cudnn.h: No such" in present.msg else _NO_CUDA_HEADERS


def _packaged_library() -> Path | None:
    return next(iter(in_nvidia_packages("cudnn/lib/libcudnn.so.[89]")), None)


@patch("theano", "the dnn path flags")
def _point_at_package(config: Any, library: Path) -> None:
    """They point at NVIDIA's package of cuDNN, if you have set none.

    Theano takes one folder of headers, and a library with no version in its name.
    """
    # Unless it is set, cuda.root is Theano's guess from where nvcc is, which a link misleads.
    roots = filter(None, [config.cuda.root, os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    toolkits = [Path(root, "include") for root in roots]
    whole = [folder for folder in toolkits if (folder / "cuda_runtime.h").exists()]
    headers = [library.parents[1] / "include", *(whole[:1] or in_nvidia_packages("cu*/include"))]
    digest = hashlib.sha256(repr((headers, library.stat().st_mtime)).encode()).hexdigest()[:12]
    folder = Path(config.base_compiledir, f"cudnn-{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    links = [(path.name, path) for each in headers for path in each.iterdir()]
    for name, path in [("libcudnn.so", library), (library.name, library), *links]:
        with suppress(FileExistsError):
            (folder / name).symlink_to(path.absolute())
    # By its real path, from which it finds the rest of NVIDIA's packages.
    ctypes.CDLL(str(library.resolve()))
    config.dnn.include_path = config.dnn.library_path = config.dnn.bin_path = str(folder)


@patch("theano", "cuDNN's ops and handles", essential=True)
def adapt_ops() -> None:
    """They work with cuDNN 8 and 9, on the context's own stream."""
    dnn = sys.modules["theano.gpuarray.dnn"]
    here = os.path.dirname(__file__)
    wrap(dnn.DnnBase, "c_headers", lambda headers, op: [*headers(op), "cudnn_8.h"])
    wrap(dnn.DnnBase, "c_header_dirs", lambda folders, op: [*folders(op), here])
    wrap(dnn, "_make_handle", lambda make, context: _on_own_stream(make(context), context))
    for context in list(contexts().values()):
        if hasattr(context, "cudnn_handle"):
            _on_own_stream(context.cudnn_handle, context)


def _on_own_stream(handle: Any, context: Any) -> Any:
    """Theano leaves cuDNN on the default stream, for which waiting on its own does not wait."""
    library = sys.modules["theano.gpuarray.dnn"]._dnn_lib()
    cuda_api.push_context(native.cuda_context(context.ptr))  # a scope would prepare Theano again
    try:
        status = library.cudnnSetStream(handle, ctypes.c_void_p(native.streams(context.ptr)[0]))
    finally:
        cuda_api.pop_context()
    if status:
        raise RuntimeError(f"cudnnSetStream failed with status {status}.")
    return handle
