"""Scales plain Nomad groups, by their policies or on request."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.base.loops import Routine, describe_failure, every
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.model.scaling import ScalingPolicy
from yurt.model.versions import parse_version
from yurt.net.nomad.api import Api, NomadError
from yurt.net.nomad.variables import Variables
from yurt.net.prometheus import Prometheus
from yurt.policy.scaling.decide import ScalingDecision, Situation, cooldown_left, decide, usage_of
from yurt.scaling.groups.job_policies import JobPolicies
from yurt.scaling.groups.jobs import ChangedMeanwhile, Deploying, JobView, NomadJobs, key_of
from yurt.scaling.groups.leadership import DryRunLeadership, Leadership, NotLeader, SharedRecords
from yurt.scaling.groups.scaling_blocks import Strategies
from yurt.scaling.groups.usage import GroupUsage
from yurt.scaling.groups.written import Written
from yurt.scaling.journal import Journal, Scaling, SherpaEvent, decided_scaling, new_scaling

JOBS_AT_ONCE = 64
GROUP_SECONDS = 60.0
REPORT_SECONDS = 1.0
BLOCK_SECONDS = 10.0  # The Nomad Autoscaler's default, which thresholds count in.
_DEPLOYING = "scale forbidden, job group currently deploying"
_BLOCK_IS_OFF = "its scaling block is disabled, but its policy here is enabled, and is followed"
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScalerOptions:
    autoscale: bool = False
    dry_run: bool = False
    interval: float | None = None
    source: Literal["api", "meta", "none"] = "api"
    reads_blocks: bool = False  # Blocks serve the groups that have no policy from the source.
    strict: bool = True
    threads: int = 3  # Jobs being changed at once.
    cluster: str = "default"
    prometheus: str | None = None

    @property
    def reads_jobs(self) -> bool:
        return self.source == "meta" or self.reads_blocks

    @property
    def group_interval(self) -> float:
        return self.interval or (BLOCK_SECONDS if self.reads_blocks else GROUP_SECONDS)


class Refusal(Exception):
    """The refusal of a request, with Sherpa's status and its exact words."""

    def __init__(self, status: int, text: str, why: str = "") -> None:
        self.status, self.text, self.why = status, text, why


class Scaler:
    def __init__(
        self,
        api: Api,
        prometheus: Prometheus,
        journal: Journal,
        options: ScalerOptions,
        address: str,
        place: str,
        say: Say,
    ) -> None:
        self.options, self.journal, self.address = options, journal, api.address
        self._api, self._prometheus, self._say = api, prometheus, say
        self._jobs = NomadJobs(api)
        variables, root = Variables(api), f"yurt/autoscale/{options.cluster}"
        self.stored = SharedRecords(variables, f"{root}/policies/", dict[str, ScalingPolicy])
        self.latest = SharedRecords(variables, f"{root}/events/", Scaling)
        journal.shared = self.latest.values
        self._in_jobs = JobPolicies(
            api, self._jobs, reads_meta=options.source == "meta", reads_blocks=options.reads_blocks
        )
        self._usage = GroupUsage(self._jobs)
        self.leadership = (DryRunLeadership if options.dry_run else Leadership)(
            variables, f"{root}/leader", address, place, self._take_over, say
        )
        self._job_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._changing = asyncio.Semaphore(options.threads)
        self._evaluating = asyncio.Semaphore(JOBS_AT_ONCE)
        self._judged = defaultdict[str, Strategies](Strategies)
        self._warnings: dict[str, str | None] = {}
        self._policy_warnings: set[str] = set()

    @property
    def _judges(self) -> bool:
        return self.leadership.is_leader or self.options.dry_run

    def _written_for(self, job: str) -> dict[str, Written]:
        """By group. A policy from the API outranks whatever the job says."""
        stored = self.stored.values.get(job, {}) if self.options.source == "api" else {}
        own = {group: Written(policy) for group, policy in stored.items()}
        return self._in_jobs.values.get(job, {}) | own

    def _all_written(self) -> dict[str, dict[str, Written]]:
        names = self._in_jobs.values.keys() | self.stored.values.keys()
        return {job: groups for job in sorted(names) if (groups := self._written_for(job))}

    def _policies_for(self, job: str) -> dict[str, ScalingPolicy]:
        return {group: its.policy for group, its in self._written_for(job).items() if its.policy}

    @property
    def policies(self) -> dict[str, dict[str, ScalingPolicy]]:
        """Those that are followed, by job and group."""
        return {job: groups for job in self._all_written() if (groups := self._policies_for(job))}

    def policy_of(self, key: str) -> ScalingPolicy | None:
        for job, groups in self.policies.items():
            for group, policy in groups.items():
                if key_of(job, group) == key:
                    return policy
        return None

    async def start(self) -> list[Routine]:
        """Find a leader and its policies for the first request, and give what is to be repeated."""
        routines: list[Routine] = [self.leadership.step]
        # An autoscaler that takes no policy from jobs still points out those that it passes over.
        if self.options.reads_jobs or self.options.autoscale:
            routines.append(self._follow_jobs)
        for first in (*routines, self.warn_of_old_servers):
            with suppress(YurtError):
                await first()
        routines.append(every(REPORT_SECONDS, self.report_errors))
        if self.options.autoscale:
            routines.append(every(self.options.group_interval, self.evaluate))
            routines.append(self._usage.step)
        return routines

    async def _follow_jobs(self) -> float:
        await self._in_jobs.follow()
        return 0.1

    async def report_errors(self) -> None:
        if not self._judges:  # A standby has not read the stored policies, which may outrank these.
            self.journal.errors = {}
            return
        errors, warnings = {}, []
        for job, groups in self._all_written().items():
            for group, written in groups.items():
                key, policy = key_of(job, group), written.policy
                found = list(written.errors)
                if policy and policy.enabled and policy.min > policy.max:
                    found.append(reasons.bad_bounds(policy.min, policy.max).text)
                if found:
                    errors[key] = found
                warnings += [f"{key}: {text}" for text in written.warnings]
        for warning in warnings:
            if warning not in self._policy_warnings:
                self._say(warning)
        self._policy_warnings = set(warnings)
        self.journal.set_errors(errors)

    async def stop(self) -> None:
        self._usage.keep_only(())
        with suppress(YurtError, TimeoutError):
            await asyncio.wait_for(self.leadership.resign(), 3)

    async def warn_of_old_servers(self) -> None:
        members = (await self._api.get("/v1/agent/members") or {}).get("Members") or ()
        for member in members:
            version = parse_version(build := member["Tags"].get("build", "").partition(":")[0])
            if version and version.numbers < (1, 8, 2):
                self._say(
                    f"the Nomad server {member['Name']} runs {build}, where a change of count "
                    "can overwrite a deploy made at the same moment; upgrade it to 1.8.2"
                )

    def _warn_once(self, subject: str, text: str | None) -> None:
        if text and text != self._warnings.get(subject):
            self._say(text)
        self._warnings[subject] = text

    async def _take_over(self) -> None:
        self._judge_only({})
        await asyncio.gather(self.stored.load(), self.latest.load())

    async def write_policies(
        self, job: str, changes: dict[str, ScalingPolicy | None], *, merge: bool
    ) -> None:
        async with self._job_locks[job]:
            await self.leadership.confirm()
            merged = (self.stored.values.get(job, {}) if merge else {}) | changes
            kept = {group: policy for group, policy in merged.items() if policy}
            await self.stored.put(job, kept)

    # Scaling by policy

    async def evaluate(self) -> None:
        """Judge every group that has a policy, each on its own."""
        if self.options.dry_run and not self.leadership.is_leader:  # Another writes them.
            await asyncio.gather(self.stored.load(), self.latest.load())
        jobs = self._all_written() if self._judges else {}
        self._judge_only(jobs)
        await asyncio.gather(*map(self._evaluate_safely, jobs, jobs.values()))

    def _judge_only(self, jobs: dict[str, dict[str, Written]]) -> None:
        self._usage.keep_only(jobs)
        keys = {key_of(job, group) for job in jobs for group in jobs[job]}
        for key in self._judged.keys() - keys:
            self.journal.forget(key)
            del self._judged[key]

    async def _evaluate_safely(self, name: str, written: dict[str, Written]) -> None:
        try:
            async with self._evaluating:
                await self._evaluate(name, written)
        except Exception as error:  # One job's trouble must never stop the rest.
            self._warn_once(name, f"{name} could not be judged: {describe_failure(error)}")
        else:
            self._warnings.pop(name, None)

    async def _evaluate(self, name: str, written: dict[str, Written]) -> None:
        job, deploying = await asyncio.gather(self._jobs.job(name), self._jobs.deploying(name))
        interval = self.options.group_interval
        groups = job.groups if job and not job.is_stopped else {}
        present = {}
        for group, its in written.items():
            if its.policy and group in groups:
                present[group] = its.policy
                continue
            count, why = 0, reasons.ABSENT
            if group in groups:
                count, why = groups[group]["Count"], reasons.not_followed(its.errors)
            stay = ScalingDecision(time=time.time(), count=count, desired=count, reason=why)
            self._judged[key_of(name, group)] = Strategies()
            self.journal.decided(key_of(name, group), stay, its.policy, interval)
        if job is None:
            self._usage.drop(name)
            return
        enabled = {group: policy for group, policy in present.items() if policy.enabled}
        with_usage = {group for group, policy in enabled.items() if policy.needs_usage}
        queries = {query for policy in enabled.values() for query in policy.queries}
        samples, readings = await asyncio.gather(
            self._usage.read(job, with_usage), self._prometheus.read(queries)
        )
        for group, policy in present.items():
            key, definition = key_of(name, group), job.groups[group]
            count, previous = definition["Count"], self.journal.latest.get(key)
            is_off = policy.enabled and (definition.get("Scaling") or {}).get("Enabled") is False
            self._warn_once(key, f"{key}: {_BLOCK_IS_OFF}" if is_off else None)
            measured = samples.get(group, ())
            cpu, memory = usage_of(measured)
            situation = Situation(
                count=count,
                pending=max(0, count - len(measured)) if measured else 0,
                why_pending="Nomad has not placed them",
                bounds=job.bounds(group),
                cpu=cpu,
                memory=memory,
                queries=readings,
                votes=list(self._judged[key].votes(policy.strategies, readings, measured, count)),
                last_scaled=self._last_scaled(key),
                blocked=reasons.DEPLOYING if group in deploying else None,
                wishes=previous.wishes if previous else (),
            )
            decision = decide(policy, situation, time.time())
            self.journal.decided(key, decision, policy, interval)
            if decision.desired == count:
                continue
            if obstacle := await self._carry_out(name, group, policy, decision):
                self.journal.held(key, obstacle)

    async def _carry_out(
        self, name: str, group: str, policy: ScalingPolicy, decision: ScalingDecision
    ) -> PoolReason | None:
        """Scale, and give what stood in the way, if anything."""
        if self.options.dry_run:
            return reasons.DRY_RUN
        key = key_of(name, group)
        async with self._job_locks[name], self._changing:
            job = await self._jobs.job(name)
            count = job and job.groups.get(group, {}).get("Count")
            is_same = count == decision.count and self._policies_for(name).get(group) == policy
            is_out = decision.desired > decision.count
            is_cooling = cooldown_left(policy, self._last_scaled(key), time.time(), out=is_out)
            if not job or job.is_stopped or is_cooling or not is_same:
                return reasons.CHANGED_MEANWHILE
            try:
                await self._apply(job, group, decided_scaling(key, decision))
            except Deploying:
                return reasons.JOB_DEPLOYING
            except ChangedMeanwhile:
                return reasons.CHANGED_MEANWHILE
            except YurtError as error:
                return PoolReason(PoolWhy.SCALING_FAILED, str(error))
        return None

    def _last_scaled(self, key: str) -> float | None:
        return last.time if (last := self.latest.values.get(key)) else None

    async def _apply(self, job: JobView, group: str, intent: Scaling) -> SherpaEvent:
        """The event is stored first, so that a leader who follows never scales a second time."""
        before = self.latest.values.get(intent.group)
        failed = replace(intent, event=replace(intent.event, status="Failed"))
        await self.leadership.confirm()
        await self.latest.put(intent.group, failed)
        if not self.leadership.is_leader:
            raise NotLeader
        try:
            evaluation = await self._jobs.scale(job, group, intent.after, f"yurt: {intent.reason}")
        except (Deploying, ChangedMeanwhile):
            await self.latest.put(intent.group, before)
            raise
        except YurtError as error:
            text = error.text if isinstance(error, NomadError) else str(error)
            self.journal.scaled(replace(failed, reason=text, reason_kind=PoolWhy.SCALING_FAILED))
            raise
        done = replace(intent, event=replace(intent.event, eval_id=evaluation))
        self.journal.scaled(done)
        await self.latest.put(intent.group, done)
        return done.event

    # Scaling on request

    async def scale(
        self, name: str, group: str, direction: str, step: int | None, meta: dict[str, str]
    ) -> SherpaEvent:
        """Raise Refusal for the first of Sherpa's reasons that applies."""
        async with self._job_locks[name]:
            for _ in range(3):
                try:
                    return await self._scale(name, group, direction, step, meta)
                except Deploying:
                    raise Refusal(403, _DEPLOYING, "another group of the job is") from None
                except ChangedMeanwhile:
                    _log.debug("%s has changed since it was read; trying again", name)
        raise Refusal(409, "job is being changed by another client")

    async def _scale(
        self, name: str, group: str, direction: str, step: int | None, meta: dict[str, str]
    ) -> SherpaEvent:
        key, strict = key_of(name, group), self.options.strict
        policy = self._policies_for(name).get(group)
        if group in await self._jobs.deploying(name):
            raise Refusal(403, _DEPLOYING)
        if strict and not policy:
            why = "; ".join(self.journal.errors.get(key, ()))
            raise Refusal(403, f"scale {direction} forbidden, no scaling policy found", why)
        if policy and (left := cooldown_left(policy, self._last_scaled(key), time.time())):
            why = f"for {left:.0f} s more"
            raise Refusal(409, "job group is currently in scaling cooldown", why)
        if not step:
            if not policy:
                raise Refusal(400, "no policy configured, specify a count to continue")
            step = policy.step_out if direction == "out" else policy.step_in
        if (job := await self._jobs.job(name)) is None:
            raise Refusal(404, "job not found")
        if strict and policy and not policy.enabled:
            raise Refusal(409, "job group scaling policy is currently disabled")
        if group not in job.groups:
            raise Refusal(409, "job group not found on Nomad cluster")
        count = job.groups[group]["Count"]
        after = count + step if direction == "out" else count - step
        lowest, highest = (policy.min, policy.max) if strict and policy else (0, after)
        why, bound = f"it would go from {count} to {after}", None
        if after > highest if direction == "out" else after < lowest:
            bound = "maximum" if direction == "out" else "minimum"
        elif (block := job.bounds(group)) and not block[0] <= after <= block[1]:
            bound = "maximum" if after > block[1] else "minimum"
            why += ", and {2} allows {0} to {1}".format(*block)
        if bound:
            raise Refusal(409, f"scaling action will break job group {bound} threshold", why)
        intent = new_scaling(key, count, after, reasons.BY_REQUEST, meta)
        return await self._apply(job, group, intent)
