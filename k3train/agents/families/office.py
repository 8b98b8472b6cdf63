"""Mail, documents, chat and a calendar, over days. Other people act only overnight."""

from typing import Any

from k3train.agents.tools import ToolError, tool
from k3train.agents.world import World

ME, DAYS, HOURS = "you", range(1, 6), range(9, 17)


class Office(World):
    """Its state has the `day`, the `people`, and the four kinds of thing. `overnight` is the story."""

    def open_office(self, people: list[str]) -> None:
        self.state.update(day=1, people=[ME, *people], mail=[], documents={}, chat={}, events=[])

    def overnight(self) -> None:
        """Called once the day has moved on."""

    def _person(self, name: str) -> str:
        if (found := name.strip().lower()) not in self.state["people"]:
            raise ToolError(f"nobody here is called {name[:40]}. There are {', '.join(self.state['people'])}")
        return found

    def deliver(self, sender: str, to: str, subject: str, text: str) -> None:
        mail = {"id": len(self.state["mail"]) + 1, "day": self.state["day"], "from": sender, "to": to}
        self.state["mail"].append(mail | {"subject": subject, "text": text, "unread": True})

    def say(self, sender: str, channel: str, text: str) -> None:
        self.state["chat"].setdefault(channel, []).append(
            {"day": self.state["day"], "from": sender, "text": text}
        )

    def save(self, name: str, text: str) -> int:
        version = self.state["documents"].get(name, {}).get("version", 0) + 1
        self.state["documents"][name] = {"version": version, "text": text}
        return version

    def schedule(self, organiser: str, title: str, day: int, hour: int, people: list[str]) -> int:
        event: dict[str, Any] = {
            "id": len(self.state["events"]) + 1,
            "organiser": organiser,
            "title": title,
            "day": day,
        }
        self.state["events"].append(event | {"hour": hour, "people": people, "cancelled": False})
        return event["id"]

    def events_of(self, person: str, day: int) -> list[dict[str, Any]]:
        return [
            x
            for x in self.state["events"]
            if person in x["people"] and x["day"] == day and not x["cancelled"]
        ]

    @tool
    def mail_list(self) -> list[dict[str, Any]]:
        """Your inbox, oldest first, without the texts."""
        shown = ("id", "day", "from", "subject", "unread")
        return [{key: mail[key] for key in shown} for mail in self.state["mail"] if mail["to"] == ME]

    @tool
    def mail_read(self, id: int) -> str:
        """The text of a mail in your inbox."""
        for mail in self.state["mail"]:
            if (mail["id"], mail["to"]) == (id, ME):
                mail["unread"] = False
                return mail["text"]
        raise ToolError("your inbox has no such mail")

    @tool
    def mail_send(self, to: str, subject: str, text: str) -> str:
        """Sends a mail, which cannot be taken back. Any answer comes the next day."""
        self.deliver(ME, self._person(to), subject, text)
        return "Sent."

    @tool
    def document_read(self, name: str) -> dict[str, Any]:
        """A shared document's text and version."""
        if name not in self.state["documents"]:
            raise ToolError(f"the documents are {', '.join(self.state['documents'])}")
        return self.state["documents"][name]

    @tool
    def document_write(self, name: str, text: str, version: int) -> str:
        """Replaces a document's whole text. Give the version that you read, or 0 for a new document."""
        if version != (newest := self.state["documents"].get(name, {}).get("version", 0)):
            raise ToolError(f"the newest version is {newest}. Read it first")
        return f"Saved as version {self.save(name, text)}."

    def _channel(self, channel: str) -> str:
        if (found := channel.removeprefix("#")) not in self.state["chat"]:
            raise ToolError(f"the channels are {', '.join(self.state['chat'])}")
        return found

    @tool
    def chat_read(self, channel: str) -> list[dict[str, Any]]:
        """A channel's messages, oldest first."""
        return self.state["chat"][self._channel(channel)]

    @tool
    def chat_post(self, channel: str, text: str) -> str:
        """Posts to a channel, where everyone sees it."""
        self.say(ME, self._channel(channel), text)
        return "Posted."

    @tool
    def calendar_free(self, person: str, day: int) -> list[int]:
        """The hours at which someone is free on a day, from 1 to 5. Work is from 9 to 17."""
        if day not in DAYS:
            raise ToolError("days are from 1 to 5")
        return sorted(set(HOURS) - {event["hour"] for event in self.events_of(self._person(person), day)})

    @tool
    def calendar_book(self, title: str, day: int, hour: int, people: list[str]) -> str:
        """Books one hour. Those who are busy then decline."""
        if day not in DAYS or day < self.state["day"] or hour not in HOURS:
            raise ToolError("that is in the past, or outside working hours")
        invited = list(dict.fromkeys(map(self._person, people)))
        free = [person for person in invited if hour in self.calendar_free(person, day)]
        declined = "".join(f" {person} declined." for person in invited if person not in free)
        return f"Booked as event {self.schedule(ME, title, day, hour, free)}.{declined}"

    @tool
    def calendar_cancel(self, id: int) -> str:
        """Cancels an event that you booked."""
        for event in self.state["events"]:
            if (event["id"], event["organiser"]) == (id, ME) and event["day"] >= self.state["day"]:
                event["cancelled"] = True
                return "Cancelled."
        raise ToolError("you have no such event to come")

    @tool
    def next_day(self) -> str:
        """Ends today. There is no going back."""
        if self.state["day"] == DAYS[-1]:
            raise ToolError("the week is over")
        self.state["day"] += 1
        self.overnight()
        unread = sum(mail["unread"] for mail in self.state["mail"] if mail["to"] == ME)
        return f"It is day {self.state['day']}. You have {unread} unread mails."
