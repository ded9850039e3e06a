import pytest

from support.guest import EmulatorFault, Guest


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "systems":
            item.add_marker(pytest.mark.flaky(reruns=2, only_rerun=[EmulatorFault.__name__]))
            # Each file has guests of its own.
            item.add_marker(pytest.mark.xdist_group(item.path.name))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Only a fault of the emulator gets a test repeated."""
    try:
        return (yield)
    except Exception as error:
        if Guest.latest and Guest.latest.met_emulator_fault():
            raise EmulatorFault from error
        raise
