"""Answers to the private module names in earlier releases' pickles, so that those keep loading."""

import sys

_MODULES = (
    *("_binding", "_children", "_cuda", "_devices", "_load_once", "_process_pool", "_streams"),
    *("_thread_pool", "_inherit", "_inherit.inheritance", "_scopes", "_scopes.inheritance"),
    "_scopes.load_once",
)
# What they held that is not a public name of `threadctx` or of `threadctx.driver`.
_MOVED = {
    "_Initializer": "threadctx._gpus.initializer:Initializer",
    "Inheritance": "threadctx._follow.inheritance:Inheritance",
    "_receive": "threadctx._loading.load_once:_receive",
}


def __getattr__(name: str) -> object:
    if name in _MOVED:
        import pkgutil

        return pkgutil.resolve_name(_MOVED[name])
    package = sys.modules["threadctx"]
    if name in package.__all__:
        return getattr(package, name)
    if not name.startswith("_") and name in package.driver.__all__:
        return getattr(package.driver, name)
    raise AttributeError(name)


sys.modules.update({f"threadctx.{name}": sys.modules[__name__] for name in _MODULES})
