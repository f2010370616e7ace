"""A request is written as its profile's letter and its model's digit: `s1` is a script's, for model 1."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.upstream.turns import MOST_TIMES_PASSED_OVER, Ticket, Turns


def with_the_first_running(requests):
    turns = Turns()
    tickets = [Ticket(*request) for request in requests.split()]
    turns.start(tickets[0])
    for ticket in tickets[1:]:
        turns.add(ticket)
    return turns, tickets


def order_on_one_slot(requests):
    turns, tickets = with_the_first_running(requests)
    order = [tickets[0]]
    for _ in tickets[1:]:
        turns.end(order[-1])
        order.append(turns.choose_next())
        turns.start(order[-1])
        turns.remove(order[-1])
    return [ticket.profile + ticket.model for ticket in order]


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        pytest.param("s1 s1 s1 a1 a1 b1", "s1 a1 b1 s1 a1 s1", id="profiles take turns"),
        pytest.param("s1 s2 s1 s2 s1 s2", "s1 s1 s1 s2 s2 s2", id="one profile's models are grouped"),
        pytest.param("a1 b2 c1 d2 e1", "a1 c1 e1 b2 d2", id="so are those of profiles that have had no turn"),
        pytest.param("s1 s1 s1 a2", "s1 a2 s1 s1", id="a turn beats the loaded model"),
    ],
)
def test_the_order(requests, expected):
    assert order_on_one_slot(requests) == expected.split()


def test_nobody_is_passed_over_for_ever():
    assert order_on_one_slot("s1 s2" + " s1" * 50).index("s2") == 1 + MOST_TIMES_PASSED_OVER


@given(st.lists(st.sampled_from(["s1", "s2", "a1", "a2", "b1"]), min_size=1, max_size=30))
def test_no_profile_has_two_turns_while_another_waits(requests):
    profiles = [request[0] for request in order_on_one_slot(" ".join(requests))]
    for place, profile in enumerate(profiles):
        later = profiles[place + 1 :]
        if profile in later:
            assert set(later) - {profile} == set(later[: later.index(profile)])


@pytest.mark.parametrize(
    ("requests", "newcomer", "refused"),
    [
        pytest.param("s1 s1 s2 b1", "a1", "s2", id="the newest of the profile that holds most"),
        pytest.param("s1 s1 s2 b1", "s3", "s3", id="that profile's own newcomer"),
        pytest.param("s1 s2", "a1", "s2", id="in a queue of one, the running one counts"),
        pytest.param("s1 a1", "s2", "s2", id="and the other is not pushed out again"),
        pytest.param("s1", "a1", "a1", id="with no queue, the newcomer"),
    ],
)
def test_who_a_full_queue_refuses(requests, newcomer, refused):
    turns, _ = with_the_first_running(requests)
    ticket = turns.choose_to_refuse(Ticket(*newcomer))
    assert ticket.profile + ticket.model == refused
