"""The no-loss guarantee with `rekey` on, and on Redis."""

import pytest

from geowatch.routing import Entry
from tests.support.faults import PROCESS_FAULTS, FaultInjector
from tests.support.pipeline import CELLS, store_salted, write_areas

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_restarted_workers_rekey_from_their_first_event(pipeline, start_exporter):
    pipeline.create(partitions=6)
    by_entity, split, moved = sorted(set(CELLS), key=CELLS.count)[-3:]
    entries = [
        Entry(topic=pipeline.output, cell=by_entity, by="entity", salts=(1, 2, 3)),
        Entry(topic=pipeline.output, cell=split, by="child", salts=tuple(range(7))),
        Entry(topic=pipeline.output, cell=moved, by="entity", salts=(9,)),
    ]
    await store_salted(pipeline, entries)
    faults = {"kill_workers": 4, "kill_one": 1, "kill_daemon": 1, "join": 1, "leave": 1}
    await FaultInjector(pipeline, start_exporter, seed=4, rekey=True).run(faults, events=80_000)

    await pipeline.assert_nothing_lost()
    keys = {record.key.decode() for record in await pipeline.records(pipeline.output)}
    assert not keys & {by_entity, split, moved}
    assert keys >= {f"{by_entity}:1", f"{by_entity}:2", f"{by_entity}:3", f"{moved}:9"}


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_on_redis_every_event_gets_exactly_one_outcome(pipeline, start_exporter, tmp_path):
    pipeline.create(partitions=6)
    areas = write_areas(tmp_path / "areas.geojson")
    injector = FaultInjector(pipeline, start_exporter, seed=8, broker_keys="lease = 2", areas=areas)
    await injector.run(dict.fromkeys(PROCESS_FAULTS, 1) | {"kill_workers": 2}, events=56_000)
    assert await pipeline.assert_nothing_lost() == 0
