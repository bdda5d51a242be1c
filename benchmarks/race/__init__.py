"""Time to a loss, beside the peers. See docs/performance.md."""
