"""A pytest plugin that puts each test into exactly one suite. See docs/development.md."""

import pytest

GUEST_FILES = {"test_bcc_tier.py": "bcc", "test_catalogue_in_tiers.py": "tiers"}
MEMORY_FILES = {
    "test_examples.py",
    "test_memory_stories.py",
    "test_oom_kills.py",
    "test_other_killers.py",
    "test_unprivileged.py",
}
KERNELS = ["6.1", "6.12", "newest"]
KERNEL_SUITES = [f"{kind}-{kernel}" for kind in ("linux", "memory") for kernel in KERNELS]
SYSTEMS = {"test_arm64.py": "arm64", "test_debian.py": "debian"}
SUITES = ["ci", "host", "torch", "frameworks", "nccl", "gpu", *GUEST_FILES.values(), "no-ebpf"]
SUITES += ["packages", *SYSTEMS.values(), "fleet", "kubernetes", "slow-ranks", *KERNEL_SUITES]


def pytest_addoption(parser):
    parser.addoption(
        "--suite",
        action="append",
        choices=["quick", *SUITES],
        help="run only the tests of this suite; can be given more than once",
    )


def kernel_of(item):
    """That of its guest, or None for a test on the host."""
    return item.callspec.params["guest"] if "guest" in item.fixturenames else None


def suite_of(item):
    if item.path.parent.name == "systems":
        return SYSTEMS.get(item.path.name, "packages")
    if item.path.parent.name in ("fleet", "kubernetes"):
        return item.path.parent.name
    for name in ("gpu", "torch", "frameworks", "nccl"):
        if item.get_closest_marker(name):
            return name
    is_extra, kernel = item.get_closest_marker("full"), kernel_of(item)
    if is_extra and item.path.name == "test_slow_ranks.py":
        return "slow-ranks"
    if not kernel:
        return "host" if is_extra else "ci"
    in_ci = item.get_closest_marker("ci_kernel")
    if in_ci and kernel in in_ci.args and not is_extra:
        return "ci"
    if item.callspec.params.get("tier") in ("netlink", "procfs") and item.path.name in GUEST_FILES:
        return "no-ebpf"
    kind = "memory" if item.path.name in MEMORY_FILES else "linux"
    return GUEST_FILES.get(item.path.name, f"{kind}-{kernel}")


def _is_wanted(item, suites):
    only = item.get_closest_marker("only_kernel")
    if only and kernel_of(item) not in only.args:
        return False
    suite = suite_of(item)
    if suite == "torch" and kernel_of(item) != KERNELS[0]:
        return False
    return not suites or suite in suites or ("quick" in suites and _is_quick(item))


def _is_quick(item):
    if suite_of(item) != "ci" or kernel_of(item) or item.get_closest_marker("slow"):
        return False
    return item.path.parent.name != "host" or "/test_catalogue.py::test_cause[" in item.nodeid


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    suites = config.getoption("suite")
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item, suites)])
    items[:] = [item for item in items if _is_wanted(item, suites)]
    for item in items:
        # Otherwise each worker would build the wheel and boot the guests for itself.
        # The ranks of `slow-ranks` would slow each other down.
        if kernel_of(item) or "wheel" in item.fixturenames or suite_of(item) == "slow-ranks":
            item.add_marker(pytest.mark.xdist_group("guest"))
