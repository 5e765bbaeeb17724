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
