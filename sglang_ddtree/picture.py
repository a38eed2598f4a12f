"""Draws a round's tree, with the accepted path, as SVG."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang_ddtree import pages

_CHARACTER, _PADDING, _GAP, _ROW, _TOP, _EDGE = 8, 12, 22, 25, 52, 12
_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


class _Box(NamedTuple):
    label: str
    parent: int
    x: int
    y: int
    width: int
    accepted: bool
    bonus: bool


def draw(seen: dict[str, Any], decode: Callable[[int], str]) -> str:
    """`seen` has a tree's `tokens` and `parents`, the accepted `path` of nodes, and the `bonus` token."""
    texts = (decode(token).translate(_VISIBLE) for token in (*seen["tokens"], seen["bonus"]))
    labels = ["".join(c if c.isprintable() else "?" for c in text) for text in texts]
    parents, bonus = [*seen["parents"], seen["path"][-1]], len(seen["tokens"])
    boxes: dict[int, _Box] = {}

    def place(node: int, x: int, row: int) -> int:
        """Returns the next free row. A node's best child shares its row."""
        width = _CHARACTER * len(labels[node]) + _PADDING
        taken = node in seen["path"] or node == bonus
        boxes[node] = _Box(labels[node], parents[node], x, _TOP + _ROW * row, width, taken, node == bonus)
        children = [child for child, parent in enumerate(parents) if parent == node]
        for child in children:
            row = place(child, x + width + _GAP, row)
        return row + (not children)

    rows = place(0, _EDGE, 0)
    accepted = len(seen["path"]) - 1
    caption = f"{bonus - 1} drafts in one pass: {accepted} accepted (blue), then the target's own (green)"
    right = max(_EDGE + _CHARACTER * len(caption), *(box.x + box.width for box in boxes.values()))
    ordered = [boxes[node] for node in range(len(labels))]
    return pages.render(
        "tree.svg", boxes=ordered, caption=caption, width=right + _EDGE, height=_TOP + _ROW * rows
    )
