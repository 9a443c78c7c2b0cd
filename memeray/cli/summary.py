"""The closing summary, for people."""

from collections import Counter
from typing import Any

from rich.filesize import decimal

_ROLES = {"val": "validation", "held_out": "held out"}
_FIGURES = ("f1", "accuracy", "calibration_error")


def summarise(output: dict[str, Any]) -> str:
    lines: list[tuple[str, str]] = []
    for name, value in output.items():
        if name == "metrics":
            lines += [(_ROLES[role], _metrics(figures)) for role, figures in value.items()]
        elif name == "trainable_parameters":
            total = output["total_parameters"]
            lines.append(("trained", f"{value:,} of {total:,} parameters ({value / total:.4%})"))
        elif name == "gates":
            lines += [
                (gate["name"], f"{'passed' if gate['passed'] else 'FAILED'}: {gate['finding']}") for gate in value
            ]
        elif name == "trials":
            lines.append((name, _show(dict(Counter(trial["state"] for trial in value)))))
        elif name == "table":
            lines += [(row["arm"], _arm(row)) for row in value]
        elif name == "cells":
            lines += [(own["model"], f"on {own['data']}: {own.get('error') or _metrics(own)}") for own in value]
        elif name == "rates" and value:
            lines += [
                (rate.replace("_", " "), "{value:.3f} ({low:.3f} to {high:.3f})".format(**own))
                for rate, own in value.items()
            ]
        elif name == "artifacts":
            lines += [(own["stage"], _artifact(own)) for own in value]
        elif name.endswith("bytes"):
            lines.append(("freed" if name == "freed_bytes" else "in all", decimal(value)))
        elif name == "coverage":
            lines += [(f"{split}, τ={tau}", _show(row)) for split, table in value.items() for tau, row in table.items()]
        elif name == "columns":
            lines.append((name, ", ".join(f"{part} from {column!r}" for part, column in value.items())))
        elif name == "labels":
            lines += [
                (own, ", ".join(f"{rows:,} × {label!r}" for label, rows in of.items())) for own, of in value.items()
            ]
        elif name == "rejects":
            lines += [("", f"{rows:,} like {example}") for example, rows in value.items()]
        elif name == "text_cut" and value:
            lines.append(("text", f"{value['share']:.1%} of rows are cut at {value['at_tokens']} tokens"))
        elif name in ("roles", "copies", "check", "modalities"):
            lines.append((name, _show(value)))
        elif isinstance(value, dict) and name != "gains":
            lines += [(part, _show(figures)) for part, figures in value.items()]
        elif name not in ("total_parameters", "gains") and value is not None:
            lines.append((name.replace("_", " "), _show(value)))
    width = max(len(name) for name, _ in lines)
    return "\n".join(["", *(f"{name:<{width}}  {text}" for name, text in lines)])


def _arm(row: dict[str, Any]) -> str:
    parts = ["AUROC {mean:.3f} ({low:.3f} to {high:.3f})".format(**row["auroc"]), f"F1 {row['f1']['mean']:.3f}"]
    if "seconds" in row:
        share = row["trainable_parameters"] / row["total_parameters"]
        parts += [f"{share:.3%} trained", f"{row['peak_memory_mb']:,.0f} MB", f"{row['seconds']:,.0f} s"]
    return ", ".join(parts)


def _artifact(artifact: dict[str, Any]) -> str:
    time = artifact["modified"][:16].replace("T", " ")
    return f"{time}  {decimal(artifact['bytes']):>9}  {artifact['state']:<10}  {artifact['uri']}"


def _metrics(figures: dict[str, Any]) -> str:
    parts = [f"{figures['rows']:,} rows"]
    if "auroc" in figures:
        parts.append(f"AUROC {figures['auroc']:.3f} ({figures['auroc_low']:.3f} to {figures['auroc_high']:.3f})")
    parts.append(_show({name: figures[name] for name in _FIGURES}))
    if copies := figures.get("copies_of_seen_rows"):
        parts.append(f"{copies:,} copies of rows that the model has seen")
    if "auroc" in figures.get("without_copies", ()):
        parts.append(f"AUROC {figures['without_copies']['auroc']:.3f} without them")
    return ", ".join(parts)


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            _show(own) if name == "classes" and isinstance(own, dict) else f"{name.replace('_', ' ')} {_show(own)}"
            for name, own in value.items()
            if own is not None
        )
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
