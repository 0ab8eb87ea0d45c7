import pytest

from pinfold.spec.states import TRANSITIONS, State, Transition


def test_a_sandbox_goes_through_every_state():
    state, seen = State.CREATED, []
    for step in ("start", "pause", "resume", "roll back", "start", "stop", "start", "remove"):
        seen.append(state := TRANSITIONS[Transition(step)][state])
    assert " ".join(seen) == "running paused running created running stopped running gone"


@pytest.mark.parametrize("transition", Transition)
def test_nothing_follows_gone(transition):
    assert State.GONE not in TRANSITIONS[transition]
