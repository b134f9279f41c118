"""One line turns recording on for a cluster: see `dask`, `ray` and `parsl` here."""
