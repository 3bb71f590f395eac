"""tests/gpu-report: check and time the GPU path in three commands. See docs/performance.md."""
