"""How well the verdict tells wrong kernels from honest ones. See docs/measurements.md."""
