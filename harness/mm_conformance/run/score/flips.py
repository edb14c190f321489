"""The pass that a black box with experts needs, once the reference has shown its near-ties."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mm_conformance.judge.experts import near_tie_margins
from mm_conformance.protocol.reference import Job, Scored
from mm_conformance.recording.entries import Routers
from mm_conformance.run.score.plan import Passes, Role


def flipped_jobs(
    passes: Passes, reference: Scored, others: Mapping[Role, Scored]
) -> dict[Role, Job]:
    """Those that are still wanted: none where routing was replayed, or no router is nearly tied."""
    pairs: dict[Role, tuple[Job, Routers | None]] = {
        "flipped": (passes.reference, routers_of(reference, others.get("twin")))
    }
    if "own" in others:
        pairs["own_flipped"] = passes.others["own"], routers_of(others["own"], others["own_twin"])
    jobs = {}
    for role, (job, routers) in pairs.items():
        if passes.has_floor and role not in others and routers and not routers.is_replayed:
            margins = near_tie_margins(routers)
            if (routers.leads > -margins).any():
                jobs[role] = replace(job, flips=tuple(margins.tolist()))
    return jobs


def routers_of(reference: Scored, twin: Scored | None) -> Routers | None:
    if (leads := reference.leads) is None:
        return None
    others = leads if twin is None or twin.leads is None else twin.leads
    # A second resizer can give a picture another number of tokens.
    noise = others - leads if others.shape == leads.shape else np.zeros_like(leads)
    return Routers(reference.is_replayed, leads.astype(np.float16), noise.astype(np.float16))
