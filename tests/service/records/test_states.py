from pinfold.service.records.states import MOVES, Status


def test_the_table_of_states_gives_the_moves_that_clients_know():
    following = {old: {new for each, new in MOVES if each is old} for old in Status}
    ending = {"Stopping", "Failed"}
    assert following == {
        "Pending": {"Running", *ending},
        "Running": {"Pausing", "Pending", *ending},
        "Pausing": {"Paused", "Running", *ending},
        "Paused": {"Resuming", "Pending", *ending},
        "Resuming": {"Running", "Paused", *ending},
        "Stopping": {"Terminated", "Failed"},
        "Terminated": set(),
        "Failed": set(),
    }
