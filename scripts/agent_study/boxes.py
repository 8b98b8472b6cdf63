"""A world that a laptop's model can learn: follow notes from box to box, and move what is found."""

import itertools
import zlib

from k3train.agents import ToolError, World, tool

BOXES, ITEMS, MAX_TURNS = "ABCDEFGH", ("pen", "cup", "key", "hat", "map", "egg"), 4


def problems(split: str) -> list[dict]:
    """Where `first` is not `home`, it holds only a note."""
    return [
        {"prompt": f"From {first} to {goal}", "first": first, "home": home, "goal": goal, "item": item}
        for first, other, goal, item in itertools.product(BOXES, BOXES, BOXES, ITEMS)
        if len({first, other, goal}) == 3
        and (zlib.crc32(f"{first}{goal}{item}".encode()) % 6 == 0) == (split == "test")
        for home in [other if (ord(first) + ord(other) + ord(item[0])) % 2 else first]
    ]


class WORLD(World):
    def setup(self) -> None:
        self.state.update(place=self.problem["home"], opened=[])

    @tool
    def open(self, box: str) -> str:
        self.state["opened"].append(box)
        if box == self.state["place"]:
            return f"a {self.problem['item']}"
        return f"see {self.state['place']}" if box == self.problem["first"] else "empty"

    @tool
    def move(self, item: str, box: str) -> str:
        if item != self.problem["item"] or self.state["place"] not in self.state["opened"]:
            raise ToolError("not found")
        self.state["place"] = box
        return "moved"

    def score(self, answer: str) -> float:
        return self.state["place"] == self.problem["goal"]

    def solve(self):
        found = yield "open", {"box": self.problem["first"]}
        if found.startswith("see"):
            found = yield "open", {"box": found.split()[1]}
        yield "move", {"item": found.split()[1], "box": self.problem["goal"]}
        return "Done"
