"""The hot path of a span, and what it needs: ids, the current context, attribute values and NVTX ranges."""
