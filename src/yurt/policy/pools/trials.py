"""Whether the latest revision works, and going back to an earlier one if it does not.

While an update is under way, any failure of the new revision counts against it. Afterwards it
takes two of one member, until the pool's `probation` has passed with none.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason
from yurt.policy.pools.pool_state import Pass
from yurt.policy.pools.roster import Rollback, Slot, SlotPhase, Trial
from yurt.policy.pools.updates import is_surplus


def judge_revision(this: Pass, failures: Sequence[tuple[Slot, PoolReason]]) -> None:
    """`failures` are those of this pass for which a member's revision may be to blame."""
    roster, trial = this.roster, this.roster.trial
    if roster.mode != "up":
        # A pool that starts, or that a run borrows, must have the definition that was asked for.
        roster.forget_history()
        return
    if trial is None:
        return
    if culprit := _find_culprit(this, trial, failures):
        trial.has_failed = True
        if roster.fallbacks and roster.pool.update.rollback:
            _roll_back(this, *culprit)
        return
    well = [slot for slot in roster.wanted if slot.revision == this.target and this.is_well(slot)]
    if not well:
        return
    trial.has_worked = True
    if trial.quiet_since is None and not _is_complete(this):
        return
    # The `min` is for a clock that has been set back.
    trial.quiet_since = min(trial.quiet_since or this.now, this.now)
    began = this.now - roster.pool.update.probation
    # A member's pause between two failures may outlast the probation.
    is_steady = any(not slot.failures or slot.since <= began for slot in well)
    if trial.quiet_since <= began and is_steady:
        roster.end_trial()


def _find_culprit(
    this: Pass, trial: Trial, failures: Sequence[tuple[Slot, PoolReason]]
) -> tuple[Slot, PoolReason] | None:
    failures = [(slot, why) for slot, why in failures if slot.revision == this.target]
    if trial.quiet_since is None:
        updated = (slot for slot in this.roster.wanted if slot.revision == this.target)
        stuck = ((slot, why) for slot in updated if (why := _why_stuck(this, slot)))
        return failures[0] if failures else next(stuck, None)
    for slot, why in failures:
        trial.quiet_since = this.now
        if slot.index in trial.suspects:
            return slot, why
        trial.suspects = [*trial.suspects, slot.index]
    return None


def _why_stuck(this: Pass, slot: Slot) -> PoolReason | None:
    if slot.phase is not SlotPhase.ACTIVE or not (seen := this.seen(slot)):
        return None
    timeout = this.roster.pool.timeout
    if slot.is_canary and seen.lacks_room and this.now - slot.since > timeout:
        return reasons.not_ready(timeout, seen.note)
    return this.why_hung(slot)


def _is_complete(this: Pass) -> bool:
    placed = (slot for slot in this.roster.wanted if slot.generation)
    return all(
        slot.revision == this.target and (slot.proven or is_surplus(this.roster, slot))
        for slot in placed
    )


def _roll_back(this: Pass, culprit: Slot, why: PoolReason) -> None:
    roster = this.roster
    trouble = reasons.halted_by(roster.name_of(culprit), why, has_failed=True)
    # If the pool goes back a second time, the file still has the definition that failed first.
    first = roster.rollback or Rollback(this.target, roster.pool.member.definition(), "", this.now)
    roster.adopt(replace(roster.pool, member=roster.retired[roster.fallbacks[-1]]))
    roster.rollback = replace(first, trouble=trouble, time=this.now)
    this.target = roster.pool.member.revision()
    culprit.proven = False
    this.actions.messages.append(f"{roster.pool.name}: {reasons.rolled_back(trouble)}")
