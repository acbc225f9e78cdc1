"""Writes the chosen tokens into a plan, and moves their sequences on."""

from fleetwing.core.step import Scoring, StepPlan
from fleetwing.scheduler.sequence import Drafts, Sequence, SharedPrefix
from fleetwing.scheduler.slots import Slots


def write_entries(
    plan: StepPlan, chosen: dict[Sequence, int], drafts: Drafts, slots: Slots
) -> None:
    entries = list(chosen.items())
    if drafts:
        entries = []
        for seq, count in chosen.items():
            entries.append((seq, count))
            for token in drafts.get(seq, ()):
                plan.drafts[len(entries)] = token
                entries.append((seq, 1))
    plan.rows = [seq.row for seq, _ in entries]
    plan.counts = [count for _, count in entries]
    shared: dict[SharedPrefix, list[int]] = {}
    for entry, (seq, count) in enumerate(entries):
        plan.starts.append(seq.planned)
        seq.in_flight += 1
        seq.planned += count
        if seq.published * slots.page_size < seq.reserved:
            plan.grants.append(slots.publish(seq))
        if seq.planned == seq.length:
            plan.sampled.append(entry)
            seq.length += 1
        if seq.shared and count == 1 and seq.shared.members > 1:
            shared.setdefault(seq.shared, []).append(entry)
        if seq.request.prompt_logprobs is not None:
            upto = min(seq.planned, len(seq.prompt) - 1)
            if upto > seq.scored:
                alternatives = seq.request.prompt_logprobs
                plan.scorings.append(Scoring(entry, seq.scored, upto - seq.scored, alternatives))
                seq.scored = upto
    plan.shared = [(len(p.keys), members) for p, members in shared.items() if len(members) > 1]
    if slots.states:
        slots.states.plan([seq for seq, _ in entries], plan)
