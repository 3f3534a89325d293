"""What the stages of sharded training cost, and what a request is expected to replay."""

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.errors import check_count


def stage_steps(rows: int, batch_size: int, epochs: int, slices: int) -> int:
    """The steps of a stage on `rows` rows: E short epochs, each of 2/(P + 1) passes rounded up to whole batches.

    Over all P stages, a shard then reads as many rows as E ordinary epochs would.

    >>> stage_steps(rows=7500, batch_size=100, epochs=5, slices=4)
    150
    """
    return epochs * -(-2 * rows // ((slices + 1) * batch_size))


def expected_cost(shards: int, slices: int, ids: int = 1) -> float:
    """The share of a whole training that a request for `ids` ids, picked at random, replays on average.

    Stage p of P is a share 2p/(P(P + 1)) of its shard's training. It is replayed if one of the m ids lies in the
    first p slices of its shard, so that over S shards

        cost = Σ_p 2p/(P(P + 1)) · (1 − (1 − p/(SP))^m)

    For one id this is (2/3 + 1/(3P))/S. It counts steps alone, and takes the slices to be of equal size.

    >>> round(expected_cost(shards=8, slices=4), 5)
    0.09375
    """
    replayed = _replayed(shards, slices, ids)
    return float(np.average(replayed, weights=np.arange(1, slices + 1)))


def expected_merged_cost(shards: int, slices: int, ids: int = 1) -> float:
    """The same for `MergedShards`, whose stages are all of one length. For one id it is (P + 1)/(2PS).

    >>> round(expected_merged_cost(shards=8, slices=4), 6)
    0.078125
    """
    return float(_replayed(shards, slices, ids).mean())


def _replayed(shards: int, slices: int, ids: int) -> NDArray[np.float64]:
    """The chance of that for each of a shard's stages."""
    shards, slices, ids = check_count("shards", shards), check_count("slices", slices), check_count("ids", ids, least=0)
    return np.asarray(1 - (1 - np.arange(1, slices + 1) / (shards * slices)) ** ids, np.float64)
