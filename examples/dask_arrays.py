"""Standardizes and multiplies a chunked array on a local Dask cluster. Run it, then: instrument report"""

import dask.array as da
import numpy as np
from distributed import Client

from instrument import profile
from instrument.integrations.dask import enable


def standardize(block):
    with profile("moments"):
        mean, deviation = block.mean(axis=0), block.std(axis=0)
    return (block - mean) / deviation


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        enable(client)
        with profile("correlate"):
            samples = da.random.default_rng(0).normal(size=(40_000, 200), chunks=(5_000, 200))
            scaled = samples.map_blocks(standardize, meta=np.empty((0, 0)))
            correlation = (scaled.T @ scaled / len(scaled)).compute()
        print(f"mean of the diagonal: {correlation.diagonal().mean():.3f}")
