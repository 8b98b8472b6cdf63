"""FLOPs, bytes or seconds by name, which add up and scale as a vector does."""

from collections.abc import Mapping


class Amounts(dict[str, float]):
    def __missing__(self, name: str) -> float:
        return 0

    def __add__(self, other: Mapping[str, float]) -> "Amounts":
        return Amounts(self | {name: self[name] + amount for name, amount in other.items()})

    def __mul__(self, times: float) -> "Amounts":
        return Amounts({name: amount * times for name, amount in self.items()})

    def add(self, other: Mapping[str, float]) -> None:
        """In place."""
        self.update(self + other)

    def total(self) -> float:
        return sum(self.values())

    def positive(self) -> "Amounts":
        return Amounts({name: amount for name, amount in self.items() if amount > 0})

    def at(self, rates: Mapping[str, float]) -> "Amounts":
        """The seconds that each takes."""
        return Amounts({name: amount / rates[name] for name, amount in self.items()})
