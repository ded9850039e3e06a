"""The libbpf tier: the probes in bpf/, and what reads them."""
