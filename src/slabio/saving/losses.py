"""The error and the size reduction of a lossy save, for the summary of ``slabio convert``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from slabio.parallel.comm import Steps
from slabio.saving.items import Contents
from slabio.saving.jobs import Job


@dataclass
class Losses:
    """A report that a save fills in, equally on every rank, if its settings hold one."""

    given_bytes: int = 0
    """The size of the values before they were cast or packed."""
    errors: dict[str, float] = field(default_factory=dict)
    """The largest absolute error in each variable that was rounded or packed."""

    def gather(self, steps: Steps, contents: Contents, jobs: Mapping[str, Job]) -> None:
        """Collect the errors of all ranks, once the jobs have been carried out. Collective."""
        meters = {name: job.conversion.meter for name, job in jobs.items()}
        found = steps.from_all(lambda: {name: m.largest for name, m in meters.items() if m})
        self.errors = {name: max(share[name] for share in found) for name in found[0]}
        self.given_bytes = sum(contents.items[job.item].schema.nbytes for job in jobs.values())
