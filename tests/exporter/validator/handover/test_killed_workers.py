"""The ordered handover on real exporters whose workers are killed, added and removed.

`python -m tests.bench.handover` does the same with twenty faults and a larger backlog, and on Redis too.
"""

import pytest

from tests.support.handover import EIGHT_FAULTS, PARTITIONS, UNITS, changes_through_faults


@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_faults_during_each_change_lose_and_reorder_nothing(pipeline, start_exporter):
    pipeline.create(PARTITIONS)
    counts, _ = await changes_through_faults(pipeline, start_exporter, EIGHT_FAULTS, backlog=2000, seed=14)
    assert counts == dict.fromkeys(UNITS, 0)
