"""Builds the deb."""

import hashlib
import textwrap
from pathlib import Path

from packager.common import GLIBC, PREFIX, PROJECT, link_tree, run, write
from packager.release import AFTER_INSTALLING, BEFORE_REMOVING, DESCRIPTION, Release


def build(tree: Path, release: Release, scratch: Path) -> Path:
    link_tree(tree, root := scratch / "root")
    write(
        root / "usr/share/doc/rankwatch/copyright",
        f"rankwatch is under {PROJECT['license']}.\n"
        f"{PREFIX}/CONTENTS lists what it carries, and {PREFIX}/licenses has their licences.\n",
    )
    files = [each for each in sorted(root.rglob("*")) if each.is_file() and not each.is_symlink()]
    sums = [f"{hashlib.md5(f.read_bytes()).hexdigest()}  {f.relative_to(root)}\n" for f in files]
    version = f"{release.version}-{release.revision}"
    fields = {
        "Package": "rankwatch",
        "Version": version,
        "Architecture": release.architecture.name,
        "Maintainer": "The rankwatch authors",
        "Installed-Size": sum(each.stat().st_size for each in files) // 1024,
        "Depends": f"libc6 (>= {GLIBC[0]}.{GLIBC[1]})",
        "Section": "admin",
        "Priority": "optional",
        "Description": f"{PROJECT['description']}\n{textwrap.indent(DESCRIPTION, ' ')}",
    }
    write(root / "DEBIAN/control", "".join(f"{name}: {text}\n" for name, text in fields.items()))
    write(root / "DEBIAN/md5sums", "".join(sums))
    for script, action, command in (
        ("postinst", "configure", AFTER_INSTALLING),
        ("prerm", "remove", BEFORE_REMOVING),
    ):
        write(root / "DEBIAN" / script, f'#!/bin/sh\n[ "$1" != {action} ] || {command}\n', 0o755)
    package = scratch / f"rankwatch_{version}_{release.architecture.name}.deb"
    # Every dpkg reads gzip.
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, package)
    return package
