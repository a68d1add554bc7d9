"""Hyperparameter search with few evaluations of the objective."""

from collections.abc import Callable, Sequence
from functools import cache


def run_coordinate_search(objective: Callable[..., float], *grids: Sequence[float]) -> tuple[float, ...]:
    """Return one value from each grid that locally maximizes `objective`, starting from the grids' midpoints."""

    def get_values(indices: tuple[int, ...]) -> tuple[float, ...]:
        return tuple(grid[index] for grid, index in zip(grids, indices, strict=True))

    evaluate = cache(lambda indices: objective(*get_values(indices)))
    best, previous = tuple(len(grid) // 2 for grid in grids), None
    while best != previous:
        previous = best
        for axis, grid in enumerate(grids):
            for direction in (1, -1):
                while 0 <= best[axis] + direction < len(grid):
                    candidate = (*best[:axis], best[axis] + direction, *best[axis + 1 :])
                    if not evaluate(best) < evaluate(candidate):
                        break
                    best = candidate
    return get_values(best)
