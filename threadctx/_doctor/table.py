"""Lays a report out for reading."""

from __future__ import annotations

import importlib.util
import textwrap
from typing import Any

from threadctx._gpus import holders


def describe(report: dict[str, Any], with_changes: bool) -> str:
    driver = f"CUDA {report['driver_version']}" if report["driver_version"] else "none"
    limit = report["cuda_visible_devices"]
    value = "" if limit["value"] is None else f"{limit['value']!r} "
    rows = [
        ("Driver", driver + (" (the threadctx simulator)" if report["simulator"] else "")),
        ("CUDA_VISIBLE_DEVICES", value + limit["effect"]),
        ("Safe to fork", "yes" if report["fork_safe"] else "no"),
        *((f"cuda{gpu['index']}", _describe_gpu(gpu)) for gpu in report["devices"]),
        *((f"Thread {t['name'] or t['ident']}", f"cuda{t['device']}") for t in report["threads"]),
        *report["libraries"].items(),
    ]
    width = max(len(label) for label, _ in rows)
    lines = [] if report["findings"] else ["No problems found.", ""]
    for finding in report["findings"]:
        lines.append(_paragraph("Problem: ", finding["problem"]))
        lines += [_paragraph("Remedy:  ", finding["remedy"]), ""]
    lines += [f"{label:<{width}}  {text}" for label, text in rows]
    lines += ["", *_describe_claims(report["claims"], report["claims_folder"])]
    if with_changes:
        lines += ["", *_describe_changes(report["changes"])]
    return "\n".join(lines)


def _describe_claims(claims: list[dict[str, Any]], folder: str) -> list[str]:
    lines = [f"Claims, through {folder}:" + ("" if claims else " none")]
    for claim in claims:
        gpu = f"{claim['uuid']} (hidden)" if claim["device"] is None else f"cuda{claim['device']}"
        lines.append(f"  {gpu}: {holders.describe(claim)}")
    return lines


def _describe_changes(changes: list[dict[str, Any]]) -> list[str]:
    lines = ["What threadctx changes in the installed libraries, once they are used with it:"]
    for row in changes:
        if importlib.util.find_spec(row["library"]):
            lines.append(f"  {row['library']}: {row['change']}. {row['why']}")
    return lines


def _describe_gpu(gpu: dict[str, Any]) -> str:
    context = "has a context" if gpu["has_context"] else "no context"
    memory = f"{gpu['total_memory'] / 2**30:.0f} GiB"
    return "  ".join([gpu["name"], memory, gpu["uuid"], gpu["pci_bus_id"], context])


def _paragraph(label: str, text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False
    )
