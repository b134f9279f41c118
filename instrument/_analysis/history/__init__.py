"""The runs of one job are each other's history. It is read from their summaries, and not from their journals."""
