"""Messages between ranks, where some have nothing to send or to receive."""

import numpy as np
import pytest

from slabio.parallel.comm import Runs, team_of

pytestmark = pytest.mark.collective


@pytest.mark.parametrize("senders", [slice(None), slice(2), slice(0)], ids=["all", "two", "none"])
def test_an_empty_buffer_at_the_address_of_the_other(comm, senders):
    team = team_of(comm)
    ranks = np.arange(team.size)
    sends = np.isin(ranks, ranks[senders])
    memory = np.full(1 + team.size, team.rank, np.uint8)
    sizes = sends * (team.rank == 0)
    sent = Runs.in_turn(memory[: int(sends[team.rank])], (ranks == 0) * int(sends[team.rank]))
    received = Runs.in_turn(memory[1:][: sizes.sum()] if sizes.any() else memory[:0], sizes * 1)

    team.swap(sent, received)

    assert team.from_all(received.buffer.tolist)[0] == ranks[senders].tolist()


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_rank_0_answers_questions_of_any_length_or_fails_on_all(comm, count):
    team, own = team_of(comm), count * comm.rank
    numbers = team.ask_root_numbers(
        lambda: (own, own), lambda asked: [*range(2**40, 2**40 + asked)]
    )
    assert numbers == [*range(2**40, 2**40 + own)]
    with pytest.raises(ZeroDivisionError):
        team.ask_root_numbers(lambda: ([0] * own, 1), lambda asked: [1 // 0])


def test_equal_facts_that_are_pickled_differently_are_the_same(comm):
    team_of(comm).same(lambda: {"length": 1.0 if comm.rank else 1})
    if comm.size > 1:
        with pytest.raises(ValueError, match="disagree on length: rank 0 has 0, rank 1 has 1"):
            team_of(comm).same(lambda: {"length": comm.rank})
