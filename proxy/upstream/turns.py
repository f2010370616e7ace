"""Decides whose turn it is at a busy upstream, and who is refused when its queue is full. `slots.py` does the waiting.

Profiles take turns: the one whose last turn is longest ago goes next. Requests with no profile count as one profile.
Among equals, a request for the model that has just run goes first, since a router would have to load any other.

    Running     Waiting, oldest first          Next
    ----------  -----------------------------  -------------------------------------------
    script      script, script, alice          alice
    model a     model b, model a, model b      the one for a; then both for b, with one load
"""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import chain

MOST_TIMES_PASSED_OVER = 8  # after which the oldest request goes, whatever its model

Profile = str | None


@dataclass(eq=False)
class Ticket:
    """One request's claim to a slot."""

    profile: Profile
    model: str
    times_passed_over: int = 0


class Turns:
    """The requests that run and wait at one upstream. `Slots` tells it of each change, and asks it to choose."""

    def __init__(self) -> None:
        self._waiting: dict[Profile, deque[Ticket]] = {}  # no queue in it is empty
        self._running: Counter[Profile] = Counter()
        self._last_turns: dict[Profile, int] = {}  # of those that have had one since the upstream was last idle
        self._turn_number = 0
        self._last_model: str | None = None

    @property
    def running(self) -> int:
        return self._running.total()

    def add(self, ticket: Ticket) -> None:
        self._waiting.setdefault(ticket.profile, deque()).append(ticket)

    def remove(self, ticket: Ticket) -> None:
        self._waiting[ticket.profile].remove(ticket)
        if not self._waiting[ticket.profile]:
            del self._waiting[ticket.profile]

    def start(self, ticket: Ticket) -> None:
        """Counts a request as running, and as its profile's latest turn."""
        self._running[ticket.profile] += 1
        self._turn_number += 1
        self._last_turns[ticket.profile] = self._turn_number
        self._last_model = ticket.model

    def end(self, ticket: Ticket) -> None:
        """Counts a request as ended. Once the upstream is idle, all profiles are equal again."""
        self._running[ticket.profile] -= 1
        if not self._waiting and not self.running:
            self._last_turns.clear()

    def choose_next(self) -> Ticket:
        """Gives the waiting request whose turn it is. At least one must wait."""
        longest_ago = min(map(self._last_turn, self._waiting))
        equals = [queue for profile, queue in self._waiting.items() if self._last_turn(profile) == longest_ago]
        oldest = equals[0][0]
        if oldest.times_passed_over >= MOST_TIMES_PASSED_OVER:
            return oldest
        chosen = next((ticket for ticket in chain(*equals) if ticket.model == self._last_model), oldest)
        if chosen is not oldest:
            oldest.times_passed_over += 1
        return chosen

    def choose_to_refuse(self, newcomer: Ticket) -> Ticket:
        """Gives who must leave a full queue: the newest request of the profile that holds the most, or the newcomer.

        Running requests count as held. Without that, two profiles would push each other out of a queue of one.
        """
        greediest = max(self._waiting, key=self._held_by, default=newcomer.profile)
        if self._held_by(greediest) > self._held_by(newcomer.profile) + 1:
            return self._waiting[greediest][-1]
        return newcomer

    def _last_turn(self, profile: Profile) -> int:
        return self._last_turns.get(profile, 0)

    def _held_by(self, profile: Profile) -> int:
        return len(self._waiting.get(profile, ())) + self._running[profile]
