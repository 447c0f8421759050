"""Scales plain Nomad groups, by their policies or on request."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from yurt.autoscale.groups import ChangedMeanwhile, Deploying, Groups, JobView
from yurt.autoscale.journal import Journal
from yurt.autoscale.leadership import Leadership, NotLeader
from yurt.autoscale.meta import MetaPolicies
from yurt.autoscale.prometheus import Prometheus
from yurt.autoscale.records import (
    Event,
    Scaling,
    Shared,
    decided_scaling,
    new_scaling,
    shared_events,
    shared_policies,
)
from yurt.engines.base import Say
from yurt.errors import YurtError
from yurt.nomad.api import Api, NomadError
from yurt.nomad.variables import Variables
from yurt.policy import scaling
from yurt.policy.scaling import Decision, Situation
from yurt.pools.loops import describe_failure
from yurt.spec.scaling import ScalingPolicy

JOBS_AT_ONCE = 64
_DEPLOYING = "scale forbidden, job group currently deploying"


@dataclass(frozen=True, kw_only=True)
class ScalerOptions:
    autoscale: bool = False
    dry_run: bool = False
    interval: float | None = None
    source: Literal["api", "meta", "none"] = "api"
    strict: bool = True
    threads: int = 3  # Jobs being changed at once.
    cluster: str = "default"
    prometheus: str | None = None


class Refusal(Exception):
    """Of a request to scale, with Sherpa's status and its exact words."""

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
        self._prometheus, self._say = prometheus, say
        self._groups = Groups(api)
        variables, root = Variables(api), f"yurt/autoscale/{options.cluster}"
        self.stored: Shared = shared_policies(variables, root)
        self.latest: Shared = shared_events(variables, root)
        self.meta = MetaPolicies(api, self._groups, say)
        self.leadership = Leadership(
            variables, f"{root}/leader", address, place, self._take_over, say
        )
        self._job_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._changing = asyncio.Semaphore(options.threads)
        self._evaluating = asyncio.Semaphore(JOBS_AT_ONCE)
        self._judged: set[str] = set()

    @property
    def policies(self) -> dict[str, dict[str, ScalingPolicy]]:
        sources = {"api": self.stored.values, "meta": self.meta.values}
        return sources.get(self.options.source, {})

    async def _take_over(self) -> None:
        self._forget(self._judged)
        await asyncio.gather(self.stored.load(), self.latest.load())

    async def write_policies(
        self, job: str, changes: dict[str, ScalingPolicy | None], *, merge: bool
    ) -> None:
        async with self._job_locks[job]:
            await self.leadership.confirm()
            merged = (self.stored.values.get(job, {}) if merge else {}) | changes
            await self.stored.put(
                job, {group: policy for group, policy in merged.items() if policy}
            )

    # By policy

    async def evaluate(self) -> None:
        """Judge every group that has a policy, each on its own."""
        policies = dict(self.policies) if self.leadership.is_leader else {}
        names = {f"{job}:{group}" for job, groups in policies.items() for group in groups}
        self._forget(self._judged - names)
        self._judged = names
        await asyncio.gather(
            *(self._evaluate_safely(job, groups) for job, groups in policies.items())
        )

    def _forget(self, names: set[str]) -> None:
        for name in names:
            self.journal.forget(name)

    async def _evaluate_safely(self, name: str, policies: dict[str, ScalingPolicy]) -> None:
        try:
            async with self._evaluating:
                await self._evaluate(name, policies)
        except Exception as error:  # One job's trouble must never stop the rest.
            self._say(f"{name} could not be judged: {describe_failure(error)}")

    async def _evaluate(self, name: str, policies: dict[str, ScalingPolicy]) -> None:
        job, deploying = await asyncio.gather(self._groups.job(name), self._groups.deploying(name))
        present = {
            group: policy
            for group, policy in policies.items()
            if job and not job.is_stopped and group in job.groups
        }
        for group in policies.keys() - present.keys():
            self.journal.decided(
                f"{name}:{group}",
                Decision(time=time.time(), count=0, desired=0, reason="no such group is running"),
            )
        if job is None:
            return
        enabled = {group: policy for group, policy in present.items() if policy.enabled}
        samples, readings = await asyncio.gather(
            self._groups.samples(
                job, {group for group, policy in enabled.items() if policy.cpu or policy.memory}
            ),
            self._prometheus.read(
                {query for policy in enabled.values() for query in policy.queries}
            ),
        )
        for group, policy in present.items():
            key = f"{name}:{group}"
            cpu, memory = scaling.usage_of(samples.get(group, ()))
            situation = Situation(
                count=job.groups[group]["Count"],
                cpu=cpu,
                memory=memory,
                queries=readings,
                last_scaled=self._last_scaled(key),
                blocked="it is being deployed" if group in deploying else None,
                wishes=previous.wishes if (previous := self.journal.latest.get(key)) else (),
            )
            self.journal.decided(key, decision := scaling.decide(policy, situation, time.time()))
            if decision.desired != decision.count and (
                obstacle := await self._carry_out(name, group, policy, decision)
            ):
                self.journal.held(key, obstacle)

    async def _carry_out(
        self, name: str, group: str, policy: ScalingPolicy, decision: Decision
    ) -> str | None:
        """Gives what stood in the way, if anything."""
        if self.options.dry_run:
            return "this is a dry run"
        key = f"{name}:{group}"
        async with self._job_locks[name], self._changing:
            job = await self._groups.job(name)
            count = job and job.groups.get(group, {}).get("Count")
            is_same = count == decision.count and self.policies.get(name, {}).get(group) == policy
            is_due = not scaling.cooldown_left(policy, self._last_scaled(key), time.time())
            if not job or job.is_stopped or not (is_same and is_due):
                return "it has changed meanwhile"
            try:
                await self._apply(job, group, decided_scaling(key, decision))
            except Deploying:
                return "Nomad waits for the job's deployment to end"
            except ChangedMeanwhile:
                return "it has changed meanwhile"
            except YurtError as error:
                return str(error)
        return None

    def _last_scaled(self, key: str) -> float | None:
        return float(last.event.time / 1e9) if (last := self.latest.values.get(key)) else None

    async def _apply(self, job: JobView, group: str, intent: Scaling) -> Event:
        """The event is stored first, so that a leader who follows never scales a second time."""
        before = self.latest.values.get(intent.group)
        failed = replace(intent, event=replace(intent.event, status="Failed"))
        await self.leadership.confirm()
        await self.latest.put(intent.group, failed)
        if not self.leadership.is_leader:
            raise NotLeader
        try:
            evaluation = await self._groups.scale(
                job, group, intent.after, f"yurt: {intent.reason}"
            )
        except (Deploying, ChangedMeanwhile):
            await self.latest.put(intent.group, before)
            raise
        except YurtError as error:
            self.journal.scaled(
                replace(failed, reason=error.text if isinstance(error, NomadError) else str(error))
            )
            raise
        done = replace(intent, event=replace(intent.event, eval_id=evaluation))
        self.journal.scaled(done)
        await self.latest.put(intent.group, done)
        return done.event

    # By hand

    async def scale(
        self, name: str, group: str, direction: str, step: int | None, meta: dict[str, str]
    ) -> Event:
        """Raises Refusal, for the first of Sherpa's reasons that applies."""
        async with self._job_locks[name]:
            for _ in range(3):
                try:
                    return await self._scale(name, group, direction, step, meta)
                except Deploying:
                    raise Refusal(403, _DEPLOYING, "another group of the job is") from None
                except ChangedMeanwhile:
                    continue
        raise Refusal(409, "job is being changed by another client")

    async def _scale(
        self, name: str, group: str, direction: str, step: int | None, meta: dict[str, str]
    ) -> Event:
        key, strict = f"{name}:{group}", self.options.strict
        policy = self.policies.get(name, {}).get(group)
        if group in await self._groups.deploying(name):
            raise Refusal(403, _DEPLOYING)
        if strict and not policy:
            raise Refusal(403, f"scale {direction} forbidden, no scaling policy found")
        if policy and (left := scaling.cooldown_left(policy, self._last_scaled(key), time.time())):
            raise Refusal(
                409, "job group is currently in scaling cooldown", f"for {left:.0f} s more"
            )
        if not step:
            if not policy:
                raise Refusal(400, "no policy configured, specify a count to continue")
            step = policy.step_out if direction == "out" else policy.step_in
        if (job := await self._groups.job(name)) is None:
            raise Refusal(404, "job not found")
        if strict and policy and not policy.enabled:
            raise Refusal(409, "job group scaling policy is currently disabled")
        if group not in job.groups:
            raise Refusal(409, "job group not found on Nomad cluster")
        count = job.groups[group]["Count"]
        after = count + step if direction == "out" else count - step
        lowest, highest = (policy.min, policy.max) if strict and policy else (0, after)
        if after > highest if direction == "out" else after < lowest:
            bound = "maximum" if direction == "out" else "minimum"
            raise Refusal(
                409,
                f"scaling action will break job group {bound} threshold",
                f"it would go from {count} to {after}",
            )
        intent = new_scaling(key, count, after, "asked for through the API", meta, by_hand=True)
        return await self._apply(job, group, intent)
