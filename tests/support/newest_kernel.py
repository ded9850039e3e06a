"""The newest kernel of Debian's backports, with an initrd that boots the older guest system."""

import re
import shutil
import subprocess
from functools import partial

from support.cache import cached
from support.debian import apt_options

SUITE = "trixie-backports"
# The guest's disk has no modules for this kernel, so those that tests need are loaded first.
MODULES = ["virtio_blk", "virtio_net", "virtio_rng", "autofs4"]
MODULES += ["bridge", "fuse", "loop", "overlay", "veth"]


def newest_kernel(base):
    """The kernel and its initrd."""
    folder = cached("newest-kernel", partial(_build, base), (base.name, MODULES))
    return folder / "vmlinuz", folder / "initrd.img"


def _build(base, output, scratch):
    packages, overlay = scratch / "packages", scratch / "overlay"
    release = _download(scratch)
    for package in scratch.glob("*.deb"):
        _run("dpkg-deb", "--extract", package, packages)
    modules = overlay / "usr/lib/modules" / release
    shutil.move(packages / "usr/lib/modules" / release, modules)
    output.mkdir()
    (modules / "vmlinuz").rename(output / "vmlinuz")
    (overlay / "lib").symlink_to("usr/lib")
    _run("depmod", "--basedir", overlay, release)
    (overlay / "conf").mkdir()
    (overlay / "conf/modules").write_text("".join(f"{name}\n" for name in MODULES))

    # The kernel unpacks one archive after another, each from a multiple of four bytes.
    older = next(base.glob("initrd.img-6.12.*")).read_bytes()
    names = "".join(f"{each.relative_to(overlay)}\n" for each in sorted(overlay.rglob("*")))
    added = _run("cpio", "--quiet", "-o", "-H", "newc", cwd=overlay, input=names.encode())
    (output / "initrd.img").write_bytes(older + bytes(-len(older) % 4) + added)


def _download(scratch):
    """Returns its release, as uname gives it."""
    apart = apt_options(SUITE, scratch)
    needs = _run("apt-cache", *apart, "depends", f"linux-image-cloud-amd64/{SUITE}").decode()
    release = re.search(r"linux-image-(\d\S+)", needs)[1]
    wanted = [f"linux-{part}-{release}" for part in ("base", "binary", "modules")]
    _run("apt-get", *apart, "download", *wanted, cwd=scratch)
    return release


def _run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout
