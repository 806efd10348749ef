"""Declares a patch, checks that it fits, and applies it once."""

from __future__ import annotations

import functools
import gc
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._locks import ForkSafeLock

_Version = tuple[int, ...]

applied: dict[tuple[str, str], list[tuple[Any, str, object, object]]] = {}  # for undo()
_ranges: dict[str, tuple[_Version, _Version | None, str]] = {}
_planned: list[list[tuple[Any, str, object]]] = []  # the edits of each patch that is being made
_lock = ForkSafeLock()


def supports(library: str, first: _Version, beyond: _Version | None, remedy: str) -> None:
    """Patches are applied to `library` only from version `first`, and before `beyond`."""
    _ranges[library] = first, beyond, remedy


def version_problem(library: str) -> str | None:
    """Why the imported `library` must not be patched, with the remedy; or None."""
    names = getattr(sys.modules.get(library), "__dict__", {})
    version = names.get("__version__") or names.get("VERSION_TEXT")
    if library not in _ranges or version is None:
        return None
    first, beyond, remedy = _ranges[library]
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if first <= numbers and (beyond is None or numbers < beyond):
        return None
    return f"threadctx does not support {library} {version}. {remedy}"


def require_supported(library: str) -> None:
    if problem := version_problem(library):
        raise ThreadCtxError(problem)


@functools.cache
def is_supported(library: str) -> bool:
    """For a library that the program has merely imported: another version gets one warning."""
    if problem := version_problem(library):
        warnings.warn(f"{problem} Until then scopes leave it alone.", RuntimeWarning, stacklevel=1)
    return problem is None


def patch(
    library: str, what: str, *, essential: bool = False
) -> Callable[[Callable[..., None]], Callable[..., bool]]:
    """Decorates the function that plans a patch with `wrap` and `replace`.

    The first paragraph of its docstring tells users the effect, in docs/changes.md. The function
    then runs once, or once for each first argument, and returns whether the patch is in place. If
    it lacks a name that it needs, nothing is changed. That raises if the patch is `essential`,
    which means that work could land on the wrong GPU without it, and otherwise warns.
    """

    def decorate(plan: Callable[..., None]) -> Callable[..., bool]:
        fits: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

        def apply(*args: Any) -> bool:
            subject, problem = args[0] if args else plan, None
            if subject not in fits:
                with _lock:
                    if subject not in fits:
                        problem = version_problem(library) or _try(library, what, plan, args)
                        if problem and essential:
                            raise ThreadCtxError(f"Cannot patch {library}'s {what}: {problem}")
                        fits[subject] = not problem
            if problem:
                text = f"Going on without the patch to {library}'s {what}: {problem}"
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            return fits[subject]

        return apply

    return decorate


def _try(library: str, what: str, plan: Callable[..., None], args: tuple[Any, ...]) -> str | None:
    _planned.append([])
    try:
        plan(*args)
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        return f"it does not fit ({error}). Upgrade threadctx, or install an older {library}."
    finally:
        edits = _planned.pop()
    on_classes = (edit for edit in edits if isinstance(edit[0], type))
    applied[library, what] = [(*edit, vars(edit[0]).get(edit[1])) for edit in on_classes]
    for edit in edits:
        set_attribute(*edit)
    return None


def undo(library: str, what: str) -> None:
    """For a patch to classes. A method that another tool has wrapped since then stays."""
    with _lock:
        for owner, name, ours, original in applied.pop((library, what), ()):
            if vars(owner)[name] is ours and original is None:
                delattr(owner, name)
            elif vars(owner)[name] is ours:
                set_attribute(owner, name, original)


def replace(owner: Any, name: str, value: object, *, is_new: bool = False) -> None:
    """Plans to set an attribute, which must exist unless it `is_new`."""
    if not is_new:
        getattr(owner, name)
    _planned[-1].append((owner, name, value))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Plans that `owner.name(...)` mean `wrapper(original, ...)`, and returns the replacement.

    That is a plain function, since ddtrace and others wrap one by replacing its code. A `wrapper`
    for a library that is still developed must pass on the arguments that it does not know.
    """
    original = getattr(owner, name)
    is_inherited = isinstance(owner, type) and name not in vars(owner)

    @functools.wraps(original, updated=())  # another tool's marks would say that this is theirs
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        now = getattr(super(owner, owner), name) if is_inherited else original
        return wrapper(now, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), (staticmethod, classmethod))
    replace(owner, name, staticmethod(wrapped) if is_static else wrapped)
    return wrapped


def set_attribute(owner: Any, name: str, value: object) -> None:
    """Also on a compiled class, and wherever `from module import function` has made a copy."""
    if isinstance(owner, ModuleType) and callable(old := vars(owner).get(name)):
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get(name) is old:
                vars(module)[name] = value
    try:
        setattr(owner, name, value)
    except TypeError:  # the class is immutable
        import ctypes

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
