"""Builds the rpm."""

from pathlib import Path

from packager import libbpf
from packager.common import GLIBC, PREFIX, PROJECT, link_tree, run, write
from packager.release import AFTER_INSTALLING, BEFORE_REMOVING, DESCRIPTION, Release

_SPEC = """\
# The files are final: nothing is to strip, compile or link them.
%global __os_install_post %nil
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: rankwatch
Version: {release.version}
Release: {release.revision}
Summary: {summary}
License: {licence}
AutoReqProv: no
Requires: glibc >= {glibc}
Requires: libgcc_s.so.1()(64bit)

%description
{description}

%install
cp -al {root}/. %buildroot

%files
%defattr(-,root,root,-)
/usr/bin/rankwatch
{prefix}

# Not in the usual script, which runs while the older release's files are still there.
%posttrans
{after_installing}

%preun
[ "$1" != 0 ] || {before_removing}
"""


def build(tree: Path, release: Release, scratch: Path) -> Path:
    link_tree(tree, root := scratch / "root")
    spec = _SPEC.format(
        release=release,
        summary=PROJECT["description"],
        licence=f"{PROJECT['license']} AND {libbpf.LICENCE} AND Python-2.0 AND LicenseRef-CONTENTS",
        glibc=f"{GLIBC[0]}.{GLIBC[1]}",
        description=DESCRIPTION,
        root=root,
        prefix=PREFIX,
        after_installing=AFTER_INSTALLING,
        before_removing=BEFORE_REMOVING,
    )
    write(scratch / "rankwatch.spec", spec)
    run(
        "rpmbuild", "-bb", "--nodeps", f"--target={release.architecture.machine}-linux",
        f"--define=_topdir {scratch}", f"--define=_dbpath {scratch}/database",
        scratch / "rankwatch.spec",
    )  # fmt: skip
    return next(scratch.glob("RPMS/*/*.rpm"))
