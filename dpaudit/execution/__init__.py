"""Running jobs: in this process, in other processes or on Dask, and resuming where they stopped."""
