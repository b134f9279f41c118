"""One pipeline from readings to metric points and requests. Export and `instrument watch` both use it."""
