"""The read model: a run, its journals, and their spans as columns. Every view and the exporter read through it."""
