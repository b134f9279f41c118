"""Where each span goes in a picture of a run."""
