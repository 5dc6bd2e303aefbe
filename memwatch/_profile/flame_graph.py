"""Sites as a flame graph, in HTML that needs no other file. assets/flame_graph.js draws it."""

import base64
import hashlib
import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

from memwatch._record.profile import Site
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


def _path(site: Site) -> list[tuple[str, str]]:
    """Each box's name and file. torch's frames are left out, but for a last one with no module."""
    frames = [frame for frame in site.stack if not frame.is_library][-_MAX_DEPTH:]
    if site.stack[-1].is_library and not (site.module and frames):
        frames.append(site.stack[-1])
    boxes = [
        (f"{f.place} {f.function.rpartition('<locals>.')[2]}" if f.file else f.function, f.file)
        for f in frames
    ]
    last = (
        f"{site.module} ({site.phase})" if site.module and site.phase else site.module or site.phase
    )
    return [(site.kind, ""), *boxes, *[(last, "")] * bool(last)]


def _tree(sites: Sequence[Site]) -> dict[str, Any]:
    root: dict[str, Any] = {"name": "all", "value": 0, "children": {}}
    for site in sites:
        node = root
        node["value"] += site.size_bytes
        for name, file in _path(site):
            if (name, file) not in node["children"]:
                named = {"name": printable(name), **({"file": printable(file)} if file else {})}
                node["children"][name, file] = {**named, "value": 0, "children": {}}
            node = node["children"][name, file]
            node["value"] += site.size_bytes
    waiting = [root]
    for node in waiting:
        wide = (c for c in node["children"].values() if c["value"] >= _THINNEST * root["value"])
        node["children"] = sorted(wide, key=lambda child: -child["value"])
        waiting += node["children"]
    return root
