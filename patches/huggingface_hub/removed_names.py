"""huggingface_hub 0.26 dropped `cached_download`, and 1.0 `HfFolder`. Older diffusers and others import them.

Only files on the Hub are downloaded. Any other address is refused: diffusers used one to fetch Python code.
"""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from compatshim import callers
from compatshim.editor import MISSING
from compatshim.patch import Editor, Patch

PATCH = Patch(
    summary="Import cached_download and HfFolder from huggingface_hub again.",
    kind="crash",
    when=("huggingface_hub>=0.26",),
    module="huggingface_hub",
    symptom=("cannot import name 'cached_download'", "cannot import name 'HfFolder'"),
    errors=("cannot import name '(cached_download|HfFolder)' from 'huggingface_hub",),
    remedy="Upgrade the package that imports them, or call hf_hub_download and get_token.",
    upstream=("huggingface/huggingface_hub#2617",),
    also=("huggingface_hub.constants",),
)

REPOSITORY = r"/(?:(?P<repo_type>dataset|space)s/)?(?P<repo_id>[^/]+(?:/[^/]+)?)"
FILE = REPOSITORY + r"/resolve/(?P<revision>[^/]+)/(?P<filename>[^?#]+)"
RETIRED_OPTIONS = ("legacy_cache_layout", "resume_download")  # the one cache has no layouts, and always resumes


def apply(edit: Editor) -> None:
    edit.fall_back(provide)
    edit.also("huggingface_hub.constants", lambda constants: constants.fall_back(provide))


def provide(module: str, name: str) -> object:
    restored = {
        "huggingface_hub.cached_download": cached_download,
        "huggingface_hub.HfFolder": HfFolder,
        "huggingface_hub.constants.hf_cache_home": vars(sys.modules[module]).get("HF_HOME"),
    }.get(f"{module}.{name}")
    return MISSING if restored is None or callers.of_name().probing else restored


def cached_download(url: str, *, force_filename: str | None = None, **options: Any) -> str:
    from huggingface_hub import constants, hf_hub_download

    found = re.fullmatch(re.escape(constants.ENDPOINT) + FILE, url)
    if found is None:
        raise OSError(
            f"cached_download is gone from huggingface_hub, and compatshim restores it only for files on the Hub, "
            f"which {url} is not. Download that file yourself, and pass its path."
        )
    if "use_auth_token" in options:
        options["token"] = options.pop("use_auth_token")
    given = {name: value for name, value in options.items() if name not in RETIRED_OPTIONS and value is not None}
    path: str = hf_hub_download(**{key: part and unquote(part) for key, part in found.groupdict().items()}, **given)
    if force_filename is None:
        return path
    target = Path(given.get("cache_dir", constants.HF_HUB_CACHE), force_filename)
    target.parent.mkdir(parents=True, exist_ok=True)
    return str(shutil.copyfile(path, target))


class HfFolder:
    """Only reads the token. `huggingface_hub.login` stores one."""

    @staticmethod
    def get_token() -> str | None:
        token: str | None = sys.modules["huggingface_hub"].get_token()
        return token


def reproduce(device: str, folder: Path) -> None:
    import os

    import huggingface_hub
    from huggingface_hub import HfFolder, cached_download, hf_hub_url
    from huggingface_hub.constants import hf_cache_home

    assert hf_cache_home == os.environ["HF_HOME"]
    os.environ["HF_TOKEN"] = "made-up"
    assert HfFolder.get_token() == "made-up"
    if not PATCH.in_range:  # the real function has another cache
        return
    assert not hasattr(huggingface_hub, "cached_download"), "a probe takes this release for an old one"

    repository, commit = folder / "datasets--someone--words", "a" * 40
    for name, text in {"refs/refs/pr/1": commit, f"snapshots/{commit}/in here/words.txt": "cached"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    url = hf_hub_url("someone/words", "in here/words.txt", repo_type="dataset", revision="refs/pr/1")
    options = {"cache_dir": folder, "local_files_only": True, "use_auth_token": False, "resume_download": True}
    assert Path(cached_download(url, **options)).read_text() == "cached"
    assert cached_download(url, force_filename="a/b.txt", **options) == str(folder / "a" / "b.txt")
    assert (folder / "a" / "b.txt").read_text() == "cached"

    from compatshim.proof import oracle

    with oracle.stopped("only for files on the Hub"):
        cached_download(f"{folder.as_uri()}/someone/words/resolve/main/pipeline.py", **options)
