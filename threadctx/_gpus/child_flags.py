"""The THEANO_FLAGS of a child process, which may use Theano though its parent never does."""

from __future__ import annotations

import configparser
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

# Theano sets this with its GPU. A new interpreter that inherits it runs on the CPU instead.
GUARD_VARIABLE = "THEANO_GPU_IS_ALREADY_ACTIVE"

_DEVICE_KEYS = ("device", "init_gpu_device", "contexts")


def guard_is_inherited() -> bool:
    """Whether a parent's Theano, and not this process's, set the guard variable."""
    ours = getattr(sys.modules.get("theano.gpuarray"), "theano_gpu_is_already_active", False)
    return os.environ.get(GUARD_VARIABLE) == "Yes" and not ours


def for_child(env: Mapping[str, str], gpus: Sequence[int]) -> str:
    """THEANO_FLAGS for a child that sees these of our GPUs, or none. The first is its default.

    A named context stays on its GPU if the child has that one, and otherwise moves to the first.
    """
    others, settings = _read(env)
    names = re.findall(r"([^;]*?)->([^;]*)", settings.get("contexts", ""))
    renamed = {f"cuda{ours}": f"cuda{childs}" for childs, ours in enumerate(gpus)}
    chosen = {}
    if not gpus:
        chosen = dict.fromkeys(settings, "") | {"device": "cpu"}
    elif settings.get("init_gpu_device") or settings.get("device", "cpu") != "cpu" or not names:
        chosen = _default_on(settings, "cuda0")
    elif "device" in settings:
        chosen = {"device": "cpu"}
    if names and gpus:
        chosen["contexts"] = ";".join(
            f"{name.strip()}->{renamed.get(device.strip(), 'cuda0')}" for name, device in names
        )
    return _join(others, chosen)


def with_default_device(env: Mapping[str, str], device: str) -> str:
    """THEANO_FLAGS with Theano's default GPU changed, and its named contexts as they were."""
    others, settings = _read(env)
    return _join(others, settings | _default_on(settings, device))


def leaves_gpu_open(env: Mapping[str, str]) -> bool:
    """Whether the flags ask for a GPU without saying which."""
    settings = _read(env)[1]
    return "cuda" in (settings.get("device"), settings.get("init_gpu_device"))


def _default_on(settings: dict[str, str], device: str) -> dict[str, str]:
    """Alone, `init_gpu_device` starts a GPU but leaves the work on the CPU."""
    if not settings.get("init_gpu_device"):
        return {"device": device}
    computes_there = settings.get("device", "cpu") != "cpu"
    return {"device": device if computes_there else "cpu", "init_gpu_device": device}


def _read(env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The flags that are not about devices, as text; and the device settings that Theano sees."""
    text, settings = env.get("THEANO_FLAGS", ""), _from_rc_files(env)
    flags = shlex.shlex(text, posix=True)  # as Theano does: with quotes, escapes and comments
    flags.whitespace, flags.whitespace_split = ",", True
    try:
        pairs = [flag.strip().partition("=") for flag in flags]
    except ValueError:
        return [text], settings  # Theano reports the open quote itself, if it is ever imported
    others = []
    for key, equals, value in pairs:
        if key in _DEVICE_KEYS and equals:
            settings[key] = value
        elif key.strip() not in ("", *_DEVICE_KEYS):  # Theano ignores `device = cuda1`
            others.append(_quote(key) + equals + _quote(value))
    return others, settings


def _join(others: list[str], settings: dict[str, str]) -> str:
    return ",".join([*others, *(f"{key}={_quote(value)}" for key, value in settings.items())])


def _quote(text: str) -> str:
    return "'" + text.replace("'", "'\"'\"'") + "'" if re.search(r"""[,#'"\\]""", text) else text


def _from_rc_files(env: Mapping[str, str]) -> dict[str, str]:
    home = env.get("HOME") or os.path.expanduser("~")
    paths = env.get("THEANORC", "~/.theanorc").split(os.pathsep)
    parser = configparser.RawConfigParser()
    try:
        parser.read(home + path[1:] if path.startswith("~/") else path for path in paths)
    except (configparser.Error, UnicodeDecodeError):
        return {}  # Theano reports that itself, if the child imports it
    return {
        key: parser.get("global", key) for key in _DEVICE_KEYS if parser.has_option("global", key)
    }
