"""Virtual environments for frameworks whose packages conflict with the project's pins."""

import subprocess
import sys
from importlib import metadata

from support.cache import cached

PACKAGES = {
    "trl": ["trl==1.20.0", "transformers==5.27.1", "accelerate==1.16.0", "datasets==5.2.0"],
    "llamafactory": [
        *("llamafactory==0.9.5", "transformers==5.6.0", "accelerate==1.11.0", "trl==0.24.0"),
        *("datasets==4.0.0", "torchaudio==2.11.1", "torchvision==0.28.0"),
    ],
    "jupyter": ["ipykernel==7.4.0", "jupyter_client==8.10.0"],
}


def programs_of(framework):
    """The folder for PATH. Its environment has links to the PyTorch that the tests use."""
    torch = metadata.distribution("torch")
    parts = sorted({file.parts[0] for file in torch.files} - {".."})

    def install(folder, _):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        # Not a .pth file, which would also bring in DeepSpeed and the project's other pins.
        packages = next(folder.glob("lib/python*/site-packages"))
        for part in parts:
            (packages / part).symlink_to(torch.locate_file(part))
        pinned = [f"torch=={torch.version}", *PACKAGES[framework]]
        subprocess.run([folder / "bin/pip", "install", "--quiet", *pinned], check=True)
        # Their native code needs a PyTorch with CUDA, and training on text needs none of it.
        subprocess.run([folder / "bin/pip", "uninstall", "-qqy", "torchvision"], check=True)
        for library in packages.glob("torchaudio/lib/*.so"):
            library.unlink()

    recipe = PACKAGES[framework], torch.version, torch.locate_file("")
    return cached(framework, install, recipe) / "bin"
