import pytest

from pinfold.spec.errors import StateError
from pinfold.spec.states import State, Transition, after


def test_a_sandbox_goes_through_every_state():
    state, seen = State.CREATED, []
    for step in ("start", "pause", "resume", "roll back", "start", "stop", "start", "remove"):
        seen.append(state := after(state, Transition(step)))
    assert " ".join(seen) == "running paused running created running stopped running gone"


@pytest.mark.parametrize("transition", Transition)
def test_nothing_follows_gone(transition):
    with pytest.raises(StateError, match=f"cannot {transition} a sandbox that is gone") as caught:
        after(State.GONE, transition)
    assert caught.value.code == "invalid_state"
