"""The old calls, until the scheduler has moved to `machine.admission`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.policy.capacity.accounts import Account, Claim, RunHolder
from yurt.store.store import Store

new: Any = import_module("yurt.machine.admission")  # This package may not import its users.


def claim_for(engine: Any, spec: WorkerSpec, project: str, size: Resources, *, step: bool) -> Claim:
    machine, is_elastic = getattr(engine, "machine", engine), spec.memory is None
    is_grouped = bool(is_elastic and machine and machine.limits_together(spec))
    size = replace(size, counts=new.counts_of(spec, project))
    return Claim(size, is_elastic, False, is_grouped, step)


class MachineAdmission:
    def __init__(self, store: Store, engine: Any, owner: str, holder: RunHolder, of: Any) -> None:
        machine = getattr(engine, "machine", engine)
        self.inner: Any
        if machine and machine.capacity:
            self.inner = new.MachineAdmission(store, machine, owner, "", holder)
            self.inner._claim_of = self.inner._packer.claim_of = of
        else:
            slots = Resources(counts={"slot": new.MOST_SUBMITTED})
            self.inner = new.Admission(Account(capacity=slots))
        self.packer = self.account = self
        self.lets_start: Callable[[str], bool] = lambda _: True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner if hasattr(self.inner, name) else self.inner.governor, name)

    def __contains__(self, name: str) -> bool:
        return name in self.inner

    def __bool__(self) -> bool:
        return bool(self.inner.has_waiting)

    @property
    def capacity(self) -> Any:
        return self.inner._account.usable

    @property
    def pipes(self) -> Any:
        return None

    @pipes.setter
    def pipes(self, pipes: Any) -> None:
        if isinstance(self.inner, new.MachineAdmission):
            self.inner._account.holder = replace(self.inner._account.holder, pipes=pipes)
            self.inner._pipeline = type(self.inner._pipeline)(pipes)

    @property
    def is_moving(self) -> bool:
        return bool(self.inner.poll_seconds < 0.1)

    @property
    def is_behind_others(self) -> bool:
        return bool(self.inner.poll_seconds > 1)

    def push(self, name: str, priority: float) -> None:
        self.inner.request(name, priority, WorkerSpec(), Resources)

    def clear(self) -> None:
        for name in self.inner.waiting(None):
            self.inner.withdraw(name)

    def admit(self) -> Any:
        return self.inner.admit(self.lets_start)

    def why_waiting(self, name: str) -> str:
        return str(self.inner.why_waiting(name))

    def add_leftover(self, account: Account) -> None:
        self.inner._ledger.new_leftovers.append(account)

    def leftovers(self) -> tuple[int, str]:
        return (found.size, found.text) if (found := self.inner.leftovers()) else (0, "")


admission_for = MachineAdmission
