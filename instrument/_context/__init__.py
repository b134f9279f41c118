"""What surrounds a run's code: which script it is, its commit, Python and packages, and where its lines were."""
