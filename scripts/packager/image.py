"""Builds the OCI image: the package's files, glibc and a shell."""

import json
import tarfile
from pathlib import Path

from packager import debian
from packager.common import PREFIX, link_tree, run, write
from packager.contents import add_component, list_components
from packager.release import Release

_BASE = {
    "libc6": "LGPL-2.1-or-later",
    "libgcc-s1": "GPL-3.0-or-later WITH GCC-exception-3.1",
    "busybox": "GPL-2.0-only",
}
# `run` and the on-event command need a shell. The rest is for such commands, and to look around.
_PROGRAMS = ["sh", "cat", "cp", "date", "env", "grep", "kill", "ls", "mkdir", "ps", "rm", "sleep"]


def build(tree: Path, release: Release, scratch: Path) -> Path:
    root, layout = scratch / "root", scratch / "layout"
    link_tree(tree, root)
    _add_base(root, release.architecture.name)
    tag = f"{release.version}-{release.revision}"
    image = f"--image={layout}:{tag}"
    run("umoci", "init", f"--layout={layout}")
    run("umoci", "new", image)
    run("umoci", "insert", "--rootless", image, root, "/")
    run(
        "umoci", "config", image, "--os=linux", f"--architecture={release.architecture.name}",
        "--config.entrypoint=/usr/bin/rankwatch", "--config.cmd=daemon",
        "--config.env=PATH=/usr/bin", f"--config.label=org.opencontainers.image.version={tag}",
    )  # fmt: skip
    run("umoci", "gc", f"--layout={layout}")
    _name(layout, f"rankwatch:{tag}")
    package = scratch / f"rankwatch-{tag}-{release.architecture.name}.tar"
    with tarfile.open(package, "w") as archive:
        for each in sorted(layout.iterdir()):
            archive.add(each, each.name)
    return package


def _add_base(root: Path, architecture: str) -> None:
    prefix = root / PREFIX[1:]
    for package in debian.binaries(list(_BASE), architecture):
        run("dpkg-deb", "--extract", package, root)
        name, version = run("dpkg-deb", "--show", package).split()
        name = name.partition(":")[0]
        texts = root.glob(f"usr/share/doc/{name}/copyright")
        origin = f"Debian {debian.RELEASE}"
        add_component(prefix / "licenses", name, version, _BASE[name], origin, texts)
    (prefix / "CONTENTS").unlink()
    write(prefix / "CONTENTS", list_components(prefix))
    for name in ("bin", "lib", "lib64"):
        if (root / "usr" / name).exists():
            (root / name).symlink_to(f"usr/{name}")
    for name in _PROGRAMS:
        (root / "usr/bin" / name).symlink_to("busybox")
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\n")
    write(root / "etc/group", "root:x:0:\n")
    for name, mode in (("root", 0o700), ("run", 0o755), ("tmp", 0o1777), ("var/lib", 0o755)):
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name).chmod(mode)


def _name(layout: Path, name: str) -> None:
    """Adds the file from which `docker load` takes the image and its name."""

    def blob(descriptor: dict[str, str]) -> str:
        return f"blobs/{descriptor['digest'].replace(':', '/')}"

    index = json.loads((layout / "index.json").read_text())
    manifest = json.loads((layout / blob(index["manifests"][0])).read_text())
    layers = [blob(each) for each in manifest["layers"]]
    entry = {"Config": blob(manifest["config"]), "RepoTags": [name], "Layers": layers}
    write(layout / "manifest.json", json.dumps([entry]))
