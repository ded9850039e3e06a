"""The libbpf and bcc tiers: the probes in bpf/, and what reads them."""
