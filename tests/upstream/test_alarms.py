import asyncio
from functools import partial

from proxy.upstream.alarms import Alarms


async def ringing_after(alarms, seconds):
    rang = asyncio.Event()
    alarms.set(rang.set, seconds)
    await asyncio.wait_for(rang.wait(), 10)


async def test_each_rings_once_and_never_early_whatever_the_order_of_setting():
    alarms, rang = Alarms(), []
    began = alarms.now()
    for seconds in (3600, 0.1, 0.01, 0.05):
        alarms.set(partial(lambda seconds: rang.append((seconds, alarms.now() >= began + seconds)), seconds), seconds)
    await ringing_after(alarms, 0.2)
    assert sorted(rang) == [(0.01, True), (0.05, True), (0.1, True)]


async def test_one_that_is_cleared_or_put_off_stays_silent():
    alarms, rang = Alarms(), []
    cleared, put_off, cleared_by_another = (partial(rang.append, name) for name in "abc")
    for alarm in (cleared, put_off, partial(alarms.clear, cleared_by_another), cleared_by_another):
        alarms.set(alarm, 0)
    alarms.clear(cleared)
    alarms.set(put_off, 3600)
    await ringing_after(alarms, 0.05)
    assert rang == []


async def test_one_that_raises_does_not_silence_the_others():
    alarms, errors = Alarms(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
    alarms.set(lambda: 1 / 0, 0)
    await ringing_after(alarms, 0)
    assert errors == [ZeroDivisionError]


async def test_one_can_be_set_after_all_have_rung():
    alarms = Alarms()
    await ringing_after(alarms, 0)
    await asyncio.sleep(0.1)
    began = alarms.now()
    await ringing_after(alarms, 0.01)
    assert alarms.now() >= began + 0.01
