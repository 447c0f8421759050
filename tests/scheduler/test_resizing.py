"""Jobs that wait for a node of a simulated cluster, while their siblings end."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.rigs.memory_engine import MIB, MemoryEngine, MemoryRunning
from tests.rigs.simulation import Machine
from tests.rigs.workspace import spike
from yurt.model.reasons import startup
from yurt.model.resources import Resources
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome, Status
from yurt.model.worker import Ending
from yurt.policy.sizing.jobs import FEWEST_ALIKE
from yurt.store.store import Store


class OneNode(MemoryEngine):
    """It runs a worker at a time, with a hard limit, and takes a second to place the next."""

    elastic = False

    def __init__(self, cluster):
        super().__init__(cluster.options)
        self.machine, self._cluster, self._node = None, cluster, asyncio.Lock()

    def largest(self, spec):
        return Resources.of(2, 1000 * MIB)

    async def start(self, worker, waiting):
        self._cluster.submitted.append(worker)
        waiting(startup.NODE)
        await self._node.acquire()
        waiting(startup.PLACED)
        try:
            self._cluster.on_start(worker)
        except StartFailed:
            self._free_node()
            raise
        script = worker.command[-1].replace("${MATRIX_N}", worker.env["MATRIX_N"])
        running = MemoryRunning(replace(worker, command=(script,)), self.options.grace)
        running.acknowledge = self._free_node
        return running

    def _free_node(self):
        asyncio.get_running_loop().call_later(1, self._node.release)


class Cluster(Machine):
    def engine(self):
        self.submitted = []
        return OneNode(self)

    def parts(self, run, keys="", count=4, **options):
        text = f"jobs: {{a: {{matrix: {{n: {list(range(count))}}}, {keys} run: '{run}'}}}}"
        return self.simulate(self.run(text, **options))[0]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path / "state", workspace=tmp_path)


def sizes(result):
    return [[each.memory_bytes // MIB for each in job.attempts] for job in result.jobs]


@pytest.mark.parametrize(("keys", "first"), [("", 256), ("memory: 200MB,", 200)])
def test_only_the_first_of_a_matrix_runs_out(cluster, keys, first):
    tried, *others = sizes(cluster.parts(f"sleep 5; {spike(300)}", keys))
    assert tried == [first, 2 * first]
    assert all(size > 300 for (size,) in others)


def test_a_new_size_is_stored_before_the_job_starts_and_is_in_its_variable(cluster):
    def look(worker):
        with Store(cluster.folder) as store:
            stored = {each.job: each.record for each in store.runs.open_attempts(1)}[worker.name]
        told = int(worker.env["YURT_MEMORY_MB"]) * MIB
        seen.append({stored.memory_bytes, stored.limit_bytes, worker.memory, worker.limit, told})

    seen, cluster.on_start = [], look
    cluster.parts(f"sleep 5; {spike(300)}")
    assert [len(each) for each in seen] == [1] * 5


@pytest.mark.parametrize(
    ("run", "is_lowered"),
    [
        (f"sleep 5; {spike(50)}", True),
        (f"sleep 0.1; {spike(50)}", False),
        (f"sleep 5; {spike('${MATRIX_N}1')}", False),
    ],
    ids=["alike", "short", "unlike"],
)
def test_a_size_falls_only_after_siblings_that_last_and_are_alike(cluster, run, is_lowered):
    (last,) = sizes(cluster.parts(run, count=10))[-1]
    assert (last < 256) is is_lowered


def test_a_service_is_resized_with_its_job(cluster):
    def fail_a_small_service(worker):
        seen.append(size := worker.services["db"].limit // MIB)
        if size < 100:
            failure = StartFailed("its service ran out", Outcome.OOM)
            failure.ending.services, failure.ending.failed_service = (
                {"db": Ending(outcome=Outcome.OOM)},
                "db",
            )
            raise failure

    seen, cluster.on_start = [], fail_a_small_service
    assert cluster.parts("sleep 5", "services: {db: {run: x, memory: 60MB}},").ok
    assert seen == [60, 120, 120, 120, 120]


def test_a_size_that_drifts_is_not_submitted_again(cluster):
    assert cluster.parts(f"sleep 5; {spike(50)}", count=20).ok
    assert len(cluster.submitted) == 20 + (20 - FEWEST_ALIKE)


def test_a_job_that_is_cancelled_as_it_is_resized_does_not_start(cluster):
    def cancel_at_the_first_resize(scheduler):
        def review():
            plain()
            if any(state.attempt.is_resized for state in scheduler.active):
                scheduler.cancel()

        resizer = scheduler._dispatcher.resizer
        plain, resizer.review = resizer.review, review

    result = cluster.parts(f"sleep 5; {spike(300)}", script=cancel_at_the_first_resize)
    assert {job.status for job in result.jobs} == {Status.CANCELLED}
    assert [worker.name for worker in cluster.submitted].count("a[n=3]") == 1
