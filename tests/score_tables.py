"""Copy each score from its one source into the docs that quote it.

    python -m tests.score_tables

rewrites the text between `<!-- KIND ARGUMENTS -->` and `<!-- end -->`:

    table                    the separators' and denoisers' scores in weights/scores.toml
    score MODEL SET          one score in weights/scores.toml
    diarization SET COLUMN   one cell of the measurements in docs/long-recordings.md
"""

import re
import tomllib

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "docs/models.md", ROOT / "docs/video.md"]
SET_NAMES = ("dev-2mix", "dev-room", "dev-talk", "dev-3mix", "dev-noisy")
GENERATED_SPAN = re.compile(r"(<!-- (?!end)(\w+) ?([^>]*?) -->).*?(<!-- end -->)", re.DOTALL)


def read_scores():
    return tomllib.loads((ROOT / "weights/scores.toml").read_text())


def format_table(scores):
    """One row per model with a score on `SET_NAMES`, by first set and then best first."""
    rows = []
    for model, by_set in scores.items():
        if set_indices := [index for index, name in enumerate(SET_NAMES) if name in by_set]:
            has_card = (ROOT / f"weights/{model}.md").exists()
            label = f"[`{model}`](../weights/{model}.md)" if has_card else f"`{model}`"
            cells = [f"{by_set[name]:.1f}" if name in by_set else "" for name in SET_NAMES]
            rows.append((set_indices[0], -by_set[SET_NAMES[set_indices[0]]], [label, *cells]))
    header = [["Model", *SET_NAMES], ["---"] * (len(SET_NAMES) + 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in header + [row[2] for row in sorted(rows)])


def read_diarization_cell(set_name, column):
    section = (ROOT / "docs/long-recordings.md").read_text().partition("## Measurements")[2]
    header, *rows = (
        [cell.strip() for cell in line.split("|")[1:]]
        for line in section.splitlines()
        if line.startswith("|")
    )
    return {row[0]: row for row in rows}[set_name][header.index(column)]


def render_page(text, scores):
    def render_span(match):
        opening, kind, arguments, closing = match.groups()
        name, _, key = arguments.partition(" ")
        renderers = {
            "table": lambda: f"\n\n{format_table(scores)}\n",
            "score": lambda: f"{scores[name][key]:.1f}",
            "diarization": lambda: read_diarization_cell(name, key),
        }
        return opening + renderers[kind]() + closing

    return GENERATED_SPAN.sub(render_span, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text(), read_scores()))
