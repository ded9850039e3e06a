"""GPU state from NVML, and Xids from the kernel log."""
