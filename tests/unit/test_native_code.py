import contextlib
import os
import subprocess
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch.sources.elf import BadElf, Elf
from rankwatch.sources.job_files import open_regular
from rankwatch.sources.native_code import demangle


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("elf") / "library.so"
    source = b"int first(void) { return 1; } int second(void) { return 2; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source, check=True)
    return path.read_bytes()


def read_from(data, size, position):
    return data[position : position + size]


def test_symbols_are_found_by_name_and_by_address(library):
    elf = Elf(partial(read_from, library))
    assert elf.function_at(elf.address_of(elf.find("second") + 2)) == b"second"
    assert elf.find("third") is None


@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.binary(min_size=8, max_size=8))))
def test_damaged_library_is_refused_or_read_within_bounds(library, damage):
    data, sizes = bytearray(library), []
    for share, noise in damage:
        position = int(share**4 * (len(data) - 8))
        data[position : position + 8] = noise

    def read(size, position):
        sizes.append(size)
        return bytes(data[position : position + size])

    with contextlib.suppress(BadElf):
        elf = Elf(read)
        elf.function_at(elf.address_of(elf.find("second") or 0))
    assert 0 < max(sizes) < 1 << 20


def test_only_the_regular_file_that_the_job_had_is_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    inode = (tmp_path / "file").stat().st_ino
    assert open_regular(str(tmp_path / "pipe")) is None
    assert open_regular(str(tmp_path / "file"), inode + 1) is None
    os.close(open_regular(str(tmp_path / "file"), inode))


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("memcpy", "memcpy"),
        ("_Z5scalePf", "scale"),
        ("_ZN2at6native4copyERKNS_6TensorE", "at::native::copy"),
        ("_ZNK3c1010TensorImpl5sizesEv", "c10::TensorImpl::sizes"),
        ("_ZN2at12_GLOBAL__N_16kernelIfEEvv", "at::(anonymous)::kernel<...>"),
        ("_ZN4c10d7BackendC2Eii", "_ZN4c10d7BackendC2Eii"),
    ],
)
def test_demangling(symbol, name):
    assert demangle(symbol) == name
