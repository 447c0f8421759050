"""Applies a job's retry rules to a failed attempt, or to the service that failed it.

The rules are imported at the first failure, which most runs never have.
"""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from yurt.model.reasons import verdicts
from yurt.model.reasons.reason import Reason
from yurt.model.results import AttemptResult
from yurt.policy.jobs.decision import Action, Decision, Limits, Settings
from yurt.policy.sizing.values import Measurement
from yurt.scheduler.state import JobState
from yurt.sizing.sizer import Sizer
from yurt.sizing.workers import least_memory

if TYPE_CHECKING:
    from yurt.policy.jobs.retry import Failure


class RetryRules:
    def __init__(self, sizer: Sizer, *, cap_flag: str | None = None) -> None:
        """`cap_flag` is the flag that sets the cap on memory, where no file's key does."""
        self._sizer, self._cap_flag = sizer, cap_flag

    def __call__(self, state: JobState, record: AttemptResult, output: str) -> Decision:
        if not (service := record.failed_service):
            return self._judge_job(state, record, output)
        decision = self._judge_service(state, service, record.culprit, output)
        return decision or self._judge_job(state, record, "")

    def _judge_job(self, state: JobState, record: AttemptResult, output: str) -> Decision:
        import random

        from yurt.config.modifiers import installed_modifiers
        from yurt.policy.jobs import retry

        sizes, failure = state.sizes, _failure_of(state.name, record, output)
        assert sizes.settings
        if record.gpus and sizes.spec.gpu < 1 and retry.ran_out_of_gpu_memory(failure):
            again = Decision(Action.RETRY, verdicts.WHOLE_CARD, sizes.settings, state.failures)
            return replace(again, needs_whole_card=True)
        known = self._sizer.hindsight(
            sizes.key, Measurement.of(record), heap_error=retry.has_heap_error(failure)
        )
        return retry.decide(
            known.worker,
            failure,
            sizes.settings,
            state.failures,
            sizes.own_limits,
            chance=random.random(),
            find_modifier=lambda name: installed_modifiers()[name].load(),
            last_good=None if record.failed_service else known.last_good,
            expected=0 if record.failed_service else known.by_inputs,
            reads_size=sizes.key.reads_size,
            cap_flag=self._cap_flag,
        )

    def _judge_service(
        self, state: JobState, name: str, record: AttemptResult, output: str
    ) -> Decision | None:
        """The verdict if the service lacked memory or was lost. Else the job's rules apply."""
        from yurt.policy.jobs import retry

        sizes, service = state.sizes, state.job.service_jobs()[name]
        assert sizes.settings
        failure = _failure_of(service.name, record, output)
        known = self._sizer.hindsight(
            sizes.key.services[name],
            Measurement.of(record),
            heap_error=retry.has_heap_error(failure),
        )
        # The reservation of an `auto` job can give way to its service.
        kept = sizes.settings.memory if state.job.worker.memory else least_memory(state.job.worker)
        largest = record.memory_bytes + sizes.own_limits.memory - kept
        decision = retry.decide(
            known.worker,
            failure,
            Settings(memory=record.memory_bytes, cpu=service.worker.cpu),
            state.failures,
            Limits(largest, sizes.limits.cpu, elastic=False),
            last_good=known.last_good,
        )
        if decision.action is Action.RETRY:
            decision = replace(decision, reason=verdicts.for_service(name, decision.reason))
        elif not decision.wanted_memory:
            return None
        return replace(decision, settings=sizes.settings, service_size=decision.settings.memory)


def give_up(state: JobState, reason: Reason) -> Decision:
    assert state.sizes.settings
    return Decision(Action.FAIL, reason, state.sizes.settings, state.failures)


def _failure_of(name: str, record: AttemptResult, output: str) -> "Failure":
    from yurt.policy.jobs.retry import Failure

    assert record.outcome
    return Failure(
        job=name,
        attempt=record.number,
        outcome=record.outcome,
        exit_code=record.exit_code,
        app_code=record.app_code,
        peak_bytes=record.peak_bytes,
        output=output,
    )
