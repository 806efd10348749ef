"""A Binding as a decorator. A body that can pause is bound only while it runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from threadctx._follow.generators import BoundCoroutine, BoundGenerator
from threadctx._scope import hooks
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import Binding

_HEAP_TYPE = 1 << 9


def decorate(binding: Binding, function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(binding, function.__func__))
    # A built-in type such as `list` never stands under an @, so it is meant as a function.
    if isinstance(function, type) and function.__flags__ & _HEAP_TYPE:
        raise TypeError(
            f"A Binding decorates a function, not the class {function.__qualname__}. Decorate its "
            "methods, or make the instance inside `with binding:`."
        )
    if not callable(function):
        raise TypeError(
            f"A Binding decorates a function, not {function!r}. To run a block on the GPU, write "
            "`with binding:`. For a pool, write `initializer=make_initializer(binding)`."
        )
    wrap = _wrap_function
    for body in (function, type(function).__call__):
        if inspect.iscoroutinefunction(body):
            wrap = _wrap_coroutine
        elif inspect.isasyncgenfunction(body):
            wrap = _wrap_async_generator
        elif inspect.isgeneratorfunction(body):
            wrap = _wrap_generator
    return functools.wraps(function)(wrap(binding, function))


def _wrap_function(binding: Binding, function: Any) -> Callable[..., Any]:
    def bound(*args: Any, **kwargs: Any) -> Any:
        result = call_bound(binding, function, args, kwargs)
        if type(result) not in _RUN_LATER:
            return result
        # Its body has yet to run. If others hold it too, it is not ours to close.
        shared = sys.getrefcount(result) > _UNSHARED
        return _bind_later_steps(binding, result, shared)

    return bound


def _wrap_coroutine(binding: Binding, function: Any) -> Callable[..., Any]:
    async def bound(*args: Any, **kwargs: Any) -> Any:
        return await BoundCoroutine(binding, function(*args, **kwargs))

    return bound


def _wrap_generator(binding: Binding, function: Any) -> Callable[..., Any]:
    def bound(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from BoundGenerator(binding, function(*args, **kwargs)))

    code = getattr(function, "__code__", None)
    return types.coroutine(bound) if code and code.co_flags & _AWAITABLE else bound


def _wrap_async_generator(binding: Binding, function: Any) -> Callable[..., Any]:
    async def bound(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        body = function(*args, **kwargs)
        steps = BoundCoroutine(binding, _start_unseen_by_loop(body))
        while True:
            try:
                item = await steps
            except StopAsyncIteration:
                return
            try:
                steps.then(body.asend((yield item)))
            except BaseException as error:
                steps.then(body.athrow(error))

    return bound


def _start_unseen_by_loop(body: AsyncGenerator[Any, Any]) -> Any:
    """An event loop closes the generators that it knows of, and would close this one unbound."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return body.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _bind_later_steps(binding: Binding, body: Any, shared: bool) -> Any:
    if type(body) in _MANAGERS:  # its own code is bound, and the block that uses it is not
        if type(body.gen) in _WRAPPERS:
            body.gen = _bind_later_steps(binding, body.gen, False)
        if hasattr(body, "func"):  # it calls this again when it is used as a decorator
            body.func = decorate(binding, body.func)
        return body
    if inspect.isasyncgen(body) and shared:
        return _SharedAsyncGenerator(binding, body)
    if inspect.isgenerator(body):
        started = inspect.getgeneratorstate(body) == inspect.GEN_SUSPENDED
        if body.gi_code.co_flags & _AWAITABLE:
            return BoundCoroutine(binding, body, started, shared)
        # A new generator around it would take no value at first, and would close it when dropped.
        if started or shared:
            return BoundGenerator(binding, body, started, shared)
    wrapper = _WRAPPERS[type(body)](binding, lambda: body)()
    wrapper.__name__, wrapper.__qualname__ = body.__name__, body.__qualname__
    return wrapper


class _SharedAsyncGenerator(AsyncGenerator[Any, Any]):
    def __init__(self, binding: Binding, body: Any) -> None:
        self._body, self._steps = body, BoundCoroutine(binding, None)

    async def asend(self, value: Any) -> Any:
        return await self._steps.then(self._body.asend(value))

    async def athrow(self, *error: Any) -> Any:
        return await self._steps.then(self._body.athrow(*error))

    async def aclose(self) -> None:
        await self._steps.then(self._body.aclose())


def _references_to_a_local() -> int:
    result = object()
    return sys.getrefcount(result)


_UNSHARED = _references_to_a_local()
_AWAITABLE = inspect.CO_ITERABLE_COROUTINE
_WRAPPERS: dict[type, Callable[[Binding, Any], Callable[..., Any]]] = {
    types.CoroutineType: _wrap_coroutine,
    types.GeneratorType: _wrap_generator,
    types.AsyncGeneratorType: _wrap_async_generator,
}
_MANAGERS = contextlib._GeneratorContextManager, contextlib._AsyncGeneratorContextManager
_RUN_LATER = {*_WRAPPERS, *_MANAGERS}
hooks.decorate = decorate
