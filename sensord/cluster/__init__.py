"""An analysis on Dask workers: partitions of time are metered in parallel, and lanes consume the merged records."""
