"""Other releases of LMCache than the one that the environment has."""

import os

from keyengine.adapters.lmcache.versions import SUPPORTED
from support import ROOT


def claim_release(parent, version):
    """A folder that, first on the path, makes the installed LMCache pass for another release."""
    info = parent / f"claims-{version}" / f"lmcache-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: lmcache\nVersion: {version}\n")
    return info.parent


def environment_of(release, *in_front):
    """For a process that runs that release, from the overlay that mk/lmcache-releases.mk makes."""
    overlays = [] if release == SUPPORTED else [ROOT / f".venvs/lmcache-{release}"]
    assert all(overlay.is_dir() for overlay in overlays)
    folders = [*in_front, *overlays, ROOT / "tests"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
