"""The longest walk through a graph within a time limit."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import cycle, islice, pairwise
from typing import Generic, TypeVar

L = TypeVar("L")

_MOST_WORK = 12_000_000
_MOST_STEPS = 100_000
_SAMPLE = 100


class TooLarge(Exception):
    """The search would take more than a few seconds."""


@dataclass(frozen=True)
class Edge(Generic[L]):
    target: int
    cost: int
    label: L


def fastest_walk(
    edges: Sequence[Sequence[Edge[L]]], starts: Iterable[int], limit: int, enough: int | None
) -> tuple[int, list[L], bool]:
    """The start and labels of a walk with the most edges whose costs sum to less than `limit`.

    The search stops at `enough` nodes. The flag says that the walk could go on for ever.
    """
    starts = list(starts)
    if enough is None and (loop := _free_cycle(edges, set(starts))):
        return loop[0], list(islice(cycle(loop[1]), _SAMPLE)), True

    # For each node, the cost of the cheapest walk of the present length that ends there; and for
    # each length, the last step of those walks.
    costs = dict.fromkeys(starts, 0)
    layers: list[dict[int, tuple[int, L]]] = []
    shapes: dict[Hashable, tuple[int, int]] = {}
    work = 0
    while len(layers) + 1 != enough:
        further: dict[int, int] = {}
        layer: dict[int, tuple[int, L]] = {}
        for node, spent in costs.items():
            work += len(edges[node]) + 4
            for edge in edges[node]:
                if spent + edge.cost < further.get(edge.target, limit):
                    further[edge.target] = spent + edge.cost
                    layer[edge.target] = (node, edge.label)
        if not further:
            break
        costs = further
        layers.append(layer)

        # Once the costs differ from earlier ones only by a constant, the steps between repeat.
        least = min(costs.values())
        shape = frozenset((node, cost - least) for node, cost in costs.items())
        length, earlier = shapes.get(shape, (0, least))
        shapes[shape] = (len(layers), least)
        if least > earlier:
            period = layers[length:]
            room = (enough or _MOST_STEPS + len(period) + 2) - 1 - len(layers)
            times = min((limit - 1 - max(costs.values())) // (least - earlier), room // len(period))
            layers += period * times
            costs = {node: cost + times * (least - earlier) for node, cost in costs.items()}
            shapes.clear()
        if work > _MOST_WORK or len(layers) > _MOST_STEPS:
            raise TooLarge

    # Of the walks that are equally long, one from an early start needs the shortest lead-in.
    walks = (_unwind(layers, node) for node in islice(costs, 20))
    start, labels = min(walks, key=lambda walk: walk[0])
    return start, labels, False


def _unwind(layers: Sequence[dict[int, tuple[int, L]]], node: int) -> tuple[int, list[L]]:
    labels = []
    for layer in reversed(layers):
        node, label = layer[node]
        labels.append(label)
    return node, labels[::-1]


def _free_cycle(edges: Sequence[Sequence[Edge[L]]], starts: set[int]) -> tuple[int, list[L]] | None:
    free = {
        node: {edge.target: edge.label for edge in out if edge.cost == 0}
        for node, out in enumerate(edges)
    }
    try:
        TopologicalSorter(free).prepare()
    except CycleError as error:
        nodes = error.args[1][::-1]  # graphlib reads edges as pointing to predecessors
        first = next(index for index, node in enumerate(nodes) if node in starts)
        nodes = nodes[first:-1] + nodes[: first + 1]
        return nodes[0], [free[a][b] for a, b in pairwise(nodes)]
    return None
