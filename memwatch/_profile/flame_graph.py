"""Sites as a flame graph, in HTML that needs no other file. assets/flame_graph.js draws it."""

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from importlib.resources import files
from typing import Any

from memwatch._record.profile import Frame, Site
from memwatch._text import printable

_MAX_DEPTH = 100
_THINNEST = 1 / 5000  # of the whole. What is thinner stays in its caller's box.


def _asset(name: str) -> str:
    return files("memwatch._profile").joinpath("assets").joinpath(name).read_text("utf-8")


def head(more_script: str = "") -> str:
    """For a page's head. Its policy lets no other script run, and nothing be fetched."""
    script = _asset("d3-flame-graph.min.js") + _asset("flame_graph.js") + more_script
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<style>{_asset('d3-flame-graph.min.css')}{_asset('flame_graph.css')}</style>\n"
        f"<script>{script}</script>\n"
    )


def figure(sites: Sequence[Site]) -> str:
    """Of a difference, only what grew."""
    tree = json.dumps(_tree([site for site in sites if site.size_bytes > 0]), separators=(",", ":"))
    tree = escape(tree, quote=False).replace("'", "&#39;")
    return (
        f"<div class=\"flame\" data-tree='{tree}'><p>"
        '<input type="search" placeholder="Find a file, function or module" aria-label="Search">'
        "<button>Reset zoom</button><output></output></p><div></div>"
        '<p class="hovered">Click a box to zoom in. Callers are above what they call.</p></div>'
    )


def page(title: str, lines: Sequence[str], sites: Sequence[Site]) -> str:
    table = escape("\n".join(lines))
    return (
        f'<!doctype html>\n<html lang="en" class="alone">\n{head()}'
        f"<title>memwatch profile</title>\n<h1>{escape(title)}</h1>\n"
        f"{figure(sites)}\n<pre>{table}</pre>\n</html>\n"
    )


def for_a_notebook(text: str, sites: Sequence[Site]) -> str:
    """The table is outside the frame, which a notebook that is not trusted leaves out."""
    inner = f'<!doctype html><html lang="en" class="alone">{head()}{figure(sites)}</html>'
    depth = max((len(_path(site)) for site in sites), default=0)
    return (
        f'<pre>{escape(text)}</pre><iframe sandbox="allow-scripts" srcdoc="{escape(inner)}" '
        f'style="width: 100%; height: {min(600, 180 + 20 * depth)}px; border: 0"></iframe>'
    )


@lru_cache(4096)
def _box(frame: Frame) -> tuple[str, str]:
    function = frame.function.rpartition("<locals>.")[2]
    return f"{frame.place} {function}" if frame.file else frame.function, frame.file


def _path(site: Site) -> list[tuple[str, str]]:
    """Each box's name and file. torch's frames are left out, but for a last one with no module."""
    frames = [frame for frame in site.stack if not frame.is_library][-_MAX_DEPTH:]
    if site.stack[-1].is_library and not (site.module and frames):
        frames.append(site.stack[-1])
    last = (
        f"{site.module} ({site.phase})" if site.module and site.phase else site.module or site.phase
    )
    return [(site.kind, ""), *map(_box, frames), *[(last, "")] * bool(last)]


def _tree(sites: Sequence[Site]) -> dict[str, Any]:
    total_bytes = sum(site.size_bytes for site in sites)
    root: dict[str, Any] = {"name": "all", "value": total_bytes, "children": []}
    waiting = [(root, [(site.size_bytes, iter(_path(site))) for site in sites])]
    while waiting:
        node, paths = waiting.pop()
        by_box = defaultdict(list)
        for path in paths:
            if box := next(path[1], None):
                by_box[box].append(path)
        for (name, file), own in by_box.items():
            if (size_bytes := sum(size for size, _ in own)) >= _THINNEST * total_bytes:
                named = {"name": printable(name), **({"file": printable(file)} if file else {})}
                node["children"].append(child := {**named, "value": size_bytes, "children": []})
                waiting.append((child, own))
        node["children"].sort(key=lambda child: -child["value"])
    return root
