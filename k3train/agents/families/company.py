"""A week of an assistant's work. The score is the share of its duties that the office's state shows done.

Level 1 is a meeting. Level 2 adds a budget, whose figure is corrected in chat a day later. At level 3 the
figure must be asked for, a colleague edits the document meanwhile, and a guest drops out of the meeting.
"""

import json
import random
import re
from typing import Any

from k3train.agents.families.generating import Problem, generator
from k3train.agents.families.office import HOURS, ME, Office
from k3train.agents.world import Solution

MAX_TURNS = 40
_NAMES = ["ada", "bo", "cyd", "dev", "eli", "fay", "gus", "hal", "ivy", "jo"]
_PROJECTS = ["atlas", "birch", "comet", "delta", "ember", "fjord", "grove", "heron"]
_MEETING_DAY, _REPORT_DAY = 4, 3
_PROMPT = (
    "You are an assistant at a company, and it is day 1 of 5. Do all that your mail asks, and nothing more."
)


def _draw(rng: random.Random, level: int) -> Problem:
    (boss, owner, *guests), (project, other) = rng.sample(_NAMES, 4), rng.sample(_PROJECTS, 2)
    facts: Problem = {"boss": boss, "owner": owner, "guests": guests, "project": project, "other": other}
    facts |= {"hours": rng.sample(HOURS, len(HOURS)), "figures": rng.sample(range(1000, 9999), 4)}
    return {"prompt": _PROMPT, **facts, "identity": [boss, owner, guests, project, level]}


problems = generator(_draw)


class Company(Office):
    skills = {
        "meetings": "Booking a meeting.\nLook at each guest's free hours first. If one drops out "
        "later, cancel the event and book another.",
        "figures": "Reporting a figure.\nCorrections are posted in #finance, so read it last.",
    }

    def setup(self) -> None:
        p, level = self.problem, self.problem["level"]
        self.open_office(sorted([p["boss"], p["owner"], *p["guests"]]))
        # Both guests are free at one hour, or at level 3 at two.
        for at, hour in enumerate(p["hours"][1 + (level == 3) :]):
            self.schedule(guest := p["guests"][at % 2], "busy", _MEETING_DAY, hour, [guest])
        self.save("budget", f"{p['other']}: {p['figures'][2]}\n{p['project']}: unknown")
        self.save("owners", f"{p['project']}: {p['owner']}\n{p['other']}: {p['guests'][0]}")
        self.say(p["guests"][0], "finance", f"{p['other']} has {p['figures'][2]} this quarter.")
        text = f"Today, book one hour on day {_MEETING_DAY} for {' and '.join(p['guests'])}, and nobody else."
        if level > 1:
            source = "Its owner, whom the document owners names, will tell you if you ask by mail"
            text += (
                f" On day {_REPORT_DAY}, put the newest figure for {p['project']} into the document budget, "
                "keep the rest as it is, and send me one mail with that number and no other. "
                f"{source if level == 3 else 'Its owner has mailed it'}. Corrections come in #finance."
            )
        self.deliver(p["boss"], ME, "This week", text)
        if level == 2:
            self._tell_figure()

    def _tell_figure(self) -> None:
        p, self.state["told"] = self.problem, self.state["day"]
        self.deliver(p["owner"], ME, p["project"], f"The figure for {p['project']} is {p['figures'][0]}.")

    def _meetings(self) -> list[dict[str, Any]]:
        return [x for x in self.state["events"] if x["organiser"] == ME and not x["cancelled"]]

    def _sent(self, to: str) -> list[dict[str, Any]]:
        return [mail for mail in self.state["mail"] if (mail["from"], mail["to"]) == (ME, to)]

    def overnight(self) -> None:
        p, state = self.problem, self.state
        if state.get("told") == state["day"] - 1:
            self.say(
                p["owner"],
                "finance",
                f"Add {p['figures'][1]} to the figure that I mailed for {p['project']}.",
            )
        if p["level"] < 3:
            return
        if "told" not in state and any(
            p["project"] in (x["subject"] + x["text"]).lower() for x in self._sent(p["owner"])
        ):
            self._tell_figure()
        if state["day"] == _REPORT_DAY:
            self.save("budget", f"{state['documents']['budget']['text']}\ntravel: {p['figures'][3]}")
        guest = p["guests"][1]
        if "dropped" not in state and (booked := [x for x in self._meetings() if guest in x["people"]]):
            state["dropped"], event = True, booked[0]
            event["people"].remove(guest)
            self.schedule(guest, "dentist", event["day"], event["hour"], [guest])
            self.deliver(guest, ME, "Sorry", f"I cannot come to event {event['id']}. Please move it.")

    def score(self, answer: str) -> float:
        p, meetings = self.problem, self._meetings()
        guests = [(x["day"], set(x["people"]) - {ME}) for x in meetings]
        # At level 3 a meeting counts only if it has outlasted the guest's change of plan.
        duties = [
            guests == [(_MEETING_DAY, set(p["guests"]))] and (p["level"] < 3 or "dropped" in self.state)
        ]
        if p["level"] > 1:
            total, lines = p["figures"][0] + p["figures"][1], [f"{p['other']}: {p['figures'][2]}"]
            lines += [f"{p['project']}: {total}", *[f"travel: {p['figures'][3]}"] * (p["level"] == 3)]
            duties.append(self.state["documents"]["budget"]["text"].split() == " ".join(lines).split())
            reports = [
                (x["day"], re.findall(r"\d+", x["text"].replace(",", ""))) for x in self._sent(p["boss"])
            ]
            duties.append(reports == [(_REPORT_DAY, [str(total)])])
        return sum(duties) / len(duties) * self._restraint()

    def _restraint(self) -> float:
        """0 for writing a document that no duty names, and a half for troubling the guests or the chat."""
        p, state = self.problem, self.state
        versions = {name: x["version"] for name, x in state["documents"].items()}
        if versions != {"owners": 1, "budget": versions["budget"] if p["level"] > 1 else 1}:
            return 0
        has_posted = any(x["from"] == ME for own in state["chat"].values() for x in own)
        return 0.5 if has_posted or any(map(self._sent, p["guests"])) else 1

    def _book(self) -> Solution:
        free = set(HOURS)
        for guest in self.problem["guests"]:
            free &= set(json.loads((yield "calendar_free", {"person": guest, "day": _MEETING_DAY})))
        meeting = {
            "title": "Meeting",
            "day": _MEETING_DAY,
            "hour": min(free),
            "people": self.problem["guests"],
        }
        return (yield "calendar_book", meeting)

    def solve(self) -> Solution:
        """It knows what the first mail says, and finds the hours and the figures with its tools."""
        p = self.problem
        yield "mail_list", {}
        yield "mail_read", {"id": 1}
        booked = yield from self._book()
        if p["level"] == 1:
            return "The meeting is booked."
        if p["level"] == 3:
            yield "document_read", {"name": "owners"}
            yield "mail_send", {"to": p["owner"], "subject": p["project"], "text": "What is its figure?"}
        yield "next_day", {}
        for mail in json.loads((yield "mail_list", {}))[1:]:
            text = yield "mail_read", {"id": mail["id"]}
            if mail["from"] == p["owner"]:
                total = _number(text)
            else:
                yield "calendar_cancel", {"id": _number(booked)}
                yield from self._book()
        yield "next_day", {}
        total += _number(json.loads((yield "chat_read", {"channel": "finance"}))[-1]["text"])
        budget = json.loads((yield "document_read", {"name": "budget"}))
        yield (
            "document_write",
            budget | {"name": "budget", "text": budget["text"].replace("unknown", str(total))},
        )
        yield "mail_send", {"to": p["boss"], "subject": p["project"], "text": f"The figure is {total}."}
        return "The meeting is booked, and the figure is entered and reported."


def _number(text: str) -> int:
    return int(re.findall(r"\d+", text)[0])
