"""A pandas group-by over partitions, none of which passes through this program.

    python examples/group_by.py

Each partition is split by the hash of its key, so that all rows of a group meet in one task. That gives exact results
also for what cannot be merged from partial ones, such as a median.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

import shoal


def load(partition: int, rows: int = 100_000) -> pd.DataFrame:
    """Made-up sales. A real program would read one file here."""
    random = np.random.default_rng(partition)
    shops = random.integers(50, size=rows)
    return pd.DataFrame({"shop": shops, "amount": random.gamma(2, 10 + shops).round(2)})


def summarize(sales: pd.DataFrame) -> pd.DataFrame:
    return sales.groupby("shop")["amount"].agg(["count", "sum", "median"])


@shoal.remote
def split(sales: pd.DataFrame, buckets: int) -> list[pd.DataFrame]:
    bucket_of = pd.util.hash_pandas_object(sales["shop"], index=False) % buckets
    return [sales[bucket_of == bucket] for bucket in range(buckets)]


@shoal.remote
def summarize_bucket(*pieces: pd.DataFrame) -> pd.DataFrame:
    return summarize(pd.concat(pieces))


def group_by(partitions: Sequence[Any], buckets: int = 4) -> pd.DataFrame:
    """`partitions` are refs to frames. `buckets` is 2 or more."""
    pieces = [split.options(num_returns=buckets).remote(partition, buckets) for partition in partitions]
    summaries = [summarize_bucket.remote(*bucket) for bucket in zip(*pieces, strict=True)]
    return pd.concat(shoal.get(summaries)).sort_index()


def main(partitions: int = 8) -> None:
    read = shoal.remote(load)
    print(group_by([read.remote(partition) for partition in range(partitions)]).nlargest(5, "sum"))


if __name__ == "__main__":
    main()
