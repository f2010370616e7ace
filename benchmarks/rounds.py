"""Measures in alternating rounds, so that a change in the machine's speed hits all that are compared alike."""

from collections.abc import Awaitable, Callable, Mapping
from statistics import median

Rounds = dict[str, list[float]]  # by name, one result for each round


async def alternate(rounds: int, runs: Mapping[str, Callable[[], Awaitable[float]]]) -> Rounds:
    """Runs each once a round. The order turns with each round. The first round only warms up."""
    results: Rounds = {name: [] for name in runs}
    for number in range(rounds + 1):
        names = list(runs)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(await runs[name]())
    return {name: values[1:] for name, values in results.items()}


def ratio(results: Rounds, name: str, base: str) -> float:
    return median(value / other for value, other in zip(results[name], results[base], strict=True))
