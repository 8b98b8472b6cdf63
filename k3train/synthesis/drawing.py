"""The graph as SVG: a tree from each seed, with dashed lines for the other edges."""

import collections
import itertools

import jinja2

from k3train.synthesis.graph import Graph

MOST_DRAWN = 1000
_ROW, _LETTER, _GAP, _TOP = 18, 7, 60, 50
_SVG = """\
<svg xmlns="http://www.w3.org/2000/svg" width="{{ width }}" height="{{ height }}"
 font-family="monospace" font-size="11.6">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="20">{{ caption }}</text>
{% for a, b, is_own in edges %}
<path d="M{{ a.end }} {{ a.y }}C{{ a.end + 40 }} {{ a.y }} {{ b.x - 40 }} {{ b.y }} {{ b.x }} {{ b.y }}"
 fill="none" {{ 'stroke="#888"' | safe if is_own else 'stroke="#9bd" stroke-dasharray="4 3"' | safe }}/>
{% endfor %}
{% for x in nodes %}
<g><title>{{ x.title }}</title>
<circle cx="{{ x.x }}" cy="{{ x.y }}" r="4" fill="{{ x.colour }}" stroke="#333"/>
<text x="{{ x.x + 8 }}" y="{{ x.y + 4 }}">{{ x.label }}</text></g>
{% endfor %}
</svg>
"""


def _colour(own: dict) -> str:
    if own["tried"]:
        return f"hsl({120 * (1 - own['failed'] / own['tried']):.0f}, 70%, 50%)"
    return "white" if own["state"] == "open" else "#888"


def draw(graph: Graph, tasks: collections.Counter[str]) -> str:
    """The concepts that are nearest to the seeds, each with its number of tasks."""
    names = sorted(graph, key=lambda x: graph.nodes[x]["depth"])[:MOST_DRAWN]
    labels = {x: x[:50] + f" ({tasks[x]})" * bool(tasks[x]) for x in names}
    children, widths, rows = collections.defaultdict(list), collections.Counter[int](), itertools.count()
    for name in names:
        children[(own := graph.nodes[name])["parent"]].append(name)
        widths[own["depth"]] = max(widths[own["depth"]], _LETTER * len(labels[name]) + _GAP)
    columns, nodes = list(itertools.accumulate(widths.values(), initial=14)), {}

    def place(name: str) -> float:
        own, below = graph.nodes[name], list(map(place, children[name])) or [_TOP + _ROW * next(rows)]
        x, y = columns[own["depth"]], (below[0] + below[-1]) / 2
        nodes[name] = {"x": x, "y": y, "end": x + 12 + _LETTER * len(labels[name]), "label": labels[name]}
        nodes[name] |= {"colour": _colour(own), "title": "\n".join([name, own["aliases"], own["state"]])}
        return y

    for seed in children[""]:
        place(seed)
    edges = [
        (nodes[a], nodes[b], graph.nodes[b]["parent"] == a)
        for a, b in graph.net.edges
        if a in nodes and b in nodes
    ]
    caption = (
        f"{len(names):,} of {len(graph):,} concepts (tasks). White: not yet expanded. Red: the policy fails."
    )
    size = {"width": max(columns[-1], _LETTER * len(caption) + 20), "height": _TOP + _ROW * next(rows)}
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_SVG)
    return template.render(nodes=nodes.values(), edges=edges, caption=caption, **size)
