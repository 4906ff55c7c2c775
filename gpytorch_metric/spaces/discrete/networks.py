"""Read a networkx graph, without importing networkx."""

from typing import Any


def is_network(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("adj", "edges", "is_directed"))


def read_network(network: Any, weights: Any, lengths: Any) -> dict[str, Any]:
    """The arguments of ``Graph.from_edges``.

    :param weights: The name of an attribute of the edges, or ``None`` for ``"weight"`` if any has that.
    :param lengths: Likewise, with ``"length"``.
    """
    edges = list(network.edges(data=True))

    def column(name: Any, usual: str) -> list[Any] | None:
        if name is None:
            found = any(usual in values for *_, values in edges)
            # As in networkx, an edge without a value counts as one.
            return [values.get(usual, 1) for *_, values in edges] if found else None
        if not isinstance(name, str):
            raise TypeError(f"With a networkx graph, {usual}s= is the name of an attribute of its edges.")
        for row, (*ends, values) in enumerate(edges):
            if name not in values:
                raise ValueError(
                    f"Row {row} of the edges, {tuple(ends)!r}, has no {name!r}; it has {list(values)}."
                )
        return [values[name] for *_, values in edges]

    return {
        "edges": [edge[:2] for edge in edges],
        "nodes": list(network),
        "weights": column(weights, "weight"),
        "lengths": column(lengths, "length"),
    }
