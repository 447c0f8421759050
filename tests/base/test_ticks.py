import asyncio

from tests.rigs.simulation import SimulatedLoop
from yurt.base.ticks import call_within


def times_of(*timers):
    """Each timer is a start and a pause. Gives the first three times at which each fires."""

    async def main():
        loop, fired = asyncio.get_running_loop(), [[] for _ in timers]
        await asyncio.sleep(1 - loop.time() % 1)
        began = loop.time()

        def repeat(times, pause):
            times.append(round(loop.time() - began, 3))
            call_within(loop, pause, lambda: repeat(times, pause))

        for times, (start, pause) in zip(fired, timers, strict=True):
            loop.call_later(start, repeat, times, pause)
        await asyncio.sleep(1)
        return [times[1:4] for times in fired]

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(main())


def test_timers_that_began_apart_fire_together_and_never_late():
    assert times_of((0.013, 0.1), (0.071, 0.1), (0.03, 0.25)) == [
        [0.1, 0.2, 0.3],
        [0.1, 0.2, 0.3],
        [0.2, 0.4, 0.6],
    ]


def test_a_short_pause_is_kept_as_it_is():
    assert times_of((0.013, 0.04)) == [[0.053, 0.093, 0.133]]
