"""Model cards for `splatwear zoo` and the Hugging Face Hub."""

import re

from splatwear.model_zoo.registry import RegistryEntry

# Any other license is declared to the Hub as "other".
_SPDX_LICENSES = ("apache-2.0", "mit", "bsd-3-clause", "cc0-1.0")
_ROW_LABELS_BY_SCORE_PREFIX = {
    "input_": "Unrefined",
    "backbone_": "Backbone alone",
    "": "Refined",
    "clean_": "A clean render, refined",
}


def format_model_card(entry: RegistryEntry) -> str:
    """Format `entry` as Markdown, with the YAML front matter that the Hub reads."""
    license_id = entry.licence.lower() if entry.licence.lower() in _SPDX_LICENSES else "other"
    properties = {
        "Architecture": entry.architecture,
        "Backbone": entry.backbone,
        "Revision": entry.revision,
        "Trained on": entry.data,
        "License": entry.licence,
        "SHA-256": entry.sha256,
    }
    lines = ["---", f"license: {license_id}", "library_name: splatwear", "---", ""]
    lines += [f"# {_escape_markdown(entry.name)}", "", _escape_markdown(entry.note), ""]
    lines += [f"- {label}: {_escape_markdown(value)}" for label, value in properties.items() if value]
    score_rows = [
        f"| {label} | {entry.scores[f'{prefix}psnr']:.1f} | {entry.scores[f'{prefix}lpips']:.3f} |"
        for prefix, label in _ROW_LABELS_BY_SCORE_PREFIX.items()
        if {f"{prefix}psnr", f"{prefix}lpips"} <= entry.scores.keys()
    ]
    if score_rows:
        lines += ["", "On held-out subjects, inside the refined region:", ""]
        lines += ["| | PSNR (dB) | LPIPS |", "|---|---|---|", *score_rows]
    return "\n".join([*lines, ""])


def _escape_markdown(text: str) -> str:
    """Collapse whitespace and escape markup, since `text` may come from an untrusted file header."""
    return re.sub(r"([\\`*_\[\]<>|#&])", r"\\\1", " ".join(text.split()))
