"""Explains what CUDA_VISIBLE_DEVICES did, from what the driver showed with it and without it."""

from __future__ import annotations

import re

from threadctx._driver.devices import Device

_FORM = "List each GPU once, by numbers or by UUIDs, with commas and no quotes, or unset it."


def explain(
    setting: str, installed: list[Device], visible: list[Device]
) -> tuple[str, list[tuple[str, str]]]:
    """Returns its effect, and the problems with their remedies."""
    numbers = {device.uuid: device.index for device in installed}
    shown = [
        f"cuda{gpu.index} is the machine's GPU {numbers.get(gpu.uuid, '?')}" for gpu in visible
    ]
    effect = f"shows {len(visible)} of {len(installed)}" + (
        ": " + ", ".join(shown) if shown else ""
    )
    problem = _problem(setting, installed, visible)
    return effect, [(f"CUDA_VISIBLE_DEVICES={setting!r} {problem}.", _FORM)] if problem else []


def _problem(setting: str, installed: list[Device], visible: list[Device]) -> str | None:
    entries = setting.split(",")
    if not setting.strip():
        return "is empty, which hides every GPU"
    if not visible and _names_one(entries[0], installed) and len(set(entries)) < len(entries):
        return "names a GPU twice, so CUDA refuses it and shows none"
    for entry, device in zip(entries, visible):
        number = re.match(r"\s*\+?\d+", entry)
        if number and number[0].strip() != entry.strip():
            return f"has the entry {entry!r}, of which CUDA reads only {number[0].strip()!r}"
        if not _names_one(entry, installed, device):
            return "was changed after CUDA had read it, which has no effect on this process"
    ignored = entries[len(visible) :]
    if len(entries) < len(visible):
        return "was changed after CUDA had read it, which has no effect on this process"
    if any(entry.strip() for entry in ignored):
        return f"has the entry {ignored[0]!r}, which CUDA rejects, along with all that follow it"
    return None


def _names_one(entry: str, installed: list[Device], wanted: Device | None = None) -> bool:
    entry = entry.strip().lstrip("+")
    return entry.startswith("MIG-") or any(
        int(entry) == device.index if entry.isdecimal() else _is_prefix(entry, device)
        for device in installed
        if wanted is None or device.uuid == wanted.uuid
    )


def _is_prefix(entry: str, device: Device) -> bool:
    return entry.startswith("GPU-") and device.uuid.lower().startswith(entry.lower())
