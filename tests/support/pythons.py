"""Builds of CPython from conda-forge, kept beside the guest's image."""

import subprocess

from support.conda import conda_environment

_MAIN = "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }"


def conda_python(release, *, free_threaded=False):
    """Linked statically."""
    name = f"python-{release}{'t' * free_threaded}"
    package = "python-freethreading" if free_threaded else "python"
    return conda_environment(name, f"{package}={release}") / "bin/python"


def shared_python(release, folder):
    """A program of another name, on a stripped copy of the release's libpython."""
    prefix = conda_python(release).parents[1]
    library = folder / f"libpython{release}.so.1.0"
    subprocess.run(["strip", "-o", library, prefix / "lib" / library.name], check=True)
    command = ["cc", "-xc", "-", "-xnone", library, f"-Wl,-rpath,{folder}", "-o", folder / "embeds"]
    subprocess.run(command, input=_MAIN.encode(), check=True)
    return ["env", f"PYTHONHOME={prefix}", folder / "embeds"]
