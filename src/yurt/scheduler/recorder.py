"""Stores what becomes of a run's attempts, and tells the sizer. All of it runs in a transaction."""

import logging

import msgspec
from msgspec.structs import replace

from yurt.machine.admission import Admission
from yurt.model.resources import GPU
from yurt.model.results import AttemptResult
from yurt.model.states import Outcome, Status
from yurt.policy.jobs.decision import Action, Decision
from yurt.policy.sizing.values import Measurement, SizeKey
from yurt.scheduler.sizes import PlannedRetry, new_record
from yurt.scheduler.state import Attempt, JobState
from yurt.sizing.sizer import Sizer
from yurt.sizing.workers import SMALLEST_RESERVATION
from yurt.store.runs import LiveRun, Runs

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, runs: Runs, run: LiveRun, sizer: Sizer, admission: Admission) -> None:
        self._runs, self._run, self._sizer, self._admission = runs, run, sizer, admission
        self._changed: dict[JobState, None] = {}

    def note_change(self, state: JobState) -> None:
        """The job's status or reason has changed. Only the last change in a step is stored."""
        self._changed[state] = None

    def forget(self, state: JobState) -> None:
        self._changed.pop(state, None)

    def store_changes(self, now: float) -> None:
        for state in self._changed:
            self._runs.set_job(state.id, state.status, state.reason, now)
        self._changed.clear()

    def open_attempt(self, state: JobState, now: float) -> Attempt:
        sizes = state.sizes
        if state.job.worker.memory is None and (leftovers := self._admission.leftovers()):
            # Cap an `auto` job at the capacity less tmpfs files, or every retry would be evicted.
            room = max(leftovers.room, SMALLEST_RESERVATION)
            sizes.limits = replace(sizes.limits, memory=min(sizes.limits.memory, room))
        revision = None if sizes.settings else self._sizer.revision
        sizes.settings = sizes.next_settings(self._sizer)
        state.attempts += 1
        log_name = f"{state.id}.{state.attempts}" if self._run.logs else None
        record = new_record(sizes, state.attempts, log_name, now, state.life.queued_at)
        record.resources = dict(state.job.worker.resources)
        if state.job.worker.gpu:
            record.gpus = list(self._admission.cards_of(state.name))
            record.resources[GPU] = sizes.spec.gpu
        _log.debug("%s: admitted as %s", state.name, record)
        self._runs.put_attempt(state.id, record)
        return Attempt(
            state.job, state.id, record, revision=revision, admitted_with=record.memory_bytes
        )

    def close_attempt(self, state: JobState, attempt: Attempt, now: float) -> None:
        record = attempt.record
        self._learn_growth(state.sizes.key, record)
        if decision := attempt.decision:
            record.decision, record.decision_kind = decision.reason.text, decision.reason.kind
            self._follow(state, attempt, decision, now)
        elif record.outcome is Outcome.OK:
            self._sizer.record(state.sizes.key, Measurement.of(record))
        self._runs.put_attempt(state.id, record)

    def close_job(self, state: JobState) -> None:
        if state.is_allowed_failure:
            self._runs.allow_failure(state.id)
        if state.attempts > 1 and state.status is not Status.CANCELLED:
            self._runs.set_plan(state.id, None)
        state.sizes.settings = None  # A run keeps the state of each of its jobs until its end.

    def _learn_growth(self, key: SizeKey, record: AttemptResult) -> None:
        """A size that a worker grew from is as much too small as one at which it was killed."""
        if record.growth:
            self._sizer.after_shortage(key, Measurement.out_of_memory(record.growth[0].from_bytes))
        for name, service in record.services.items():
            self._learn_growth(key.services[name], service)

    def _follow(self, state: JobState, attempt: Attempt, decision: Decision, now: float) -> None:
        sizes, measured = state.sizes, Measurement.of(attempt.record)
        state.failures = decision.failures
        if decision.service_size and (service := attempt.record.failed_service):
            sizes.services = sizes.services | {service: decision.service_size}
            if decision.wanted_memory:
                self._sizer.after_shortage(sizes.key.services[service], measured.services[service])
        elif decision.wanted_memory:
            self._sizer.after_shortage(sizes.key, measured)
        elif decision.suspects_memory and decision.action is Action.RETRY:
            self._sizer.after_shortage(sizes.key, measured, trying=decision.settings.memory)
        if decision.action is Action.RETRY:
            sizes.settings = decision.settings
            sizes.needs_whole_card |= decision.needs_whole_card
            state.priority = max(state.priority, decision.priority)
            plan = PlannedRetry(sizes.settings, now + decision.wait, decision.wait, sizes.services)
            self._runs.set_plan(state.id, msgspec.msgpack.encode(plan))
