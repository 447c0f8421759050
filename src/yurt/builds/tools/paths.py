"""How paths appear in the names of steps, which must be the same in every checkout and build."""

import os
import re

from msgspec import Struct

TEMPORARY = "$TMPDIR/"
_TEMPORARY_VARIABLES = "TMPDIR", "XDG_RUNTIME_DIR"  # ccache has its scratch files in the second.
# Folders that pip, uv, Go and nvcc name at random, wherever they lie, with all that leads to them.
_RANDOM_FOLDER = re.compile(
    r".*/(pip-[a-z-]+-\w{8}|\.tmp\w{6}|go-build\d+(/b\d+)?|sdists-v\d+/.+?/[\w-]{16,21}(?=/src/))/"
)
_RANDOM_WORD = re.compile(r"_[0-9a-f]{32}(?=/)|tmpxft_[0-9a-f]{8}_[0-9a-f]{8}-\d+_")


class Paths(Struct, frozen=True):
    folder: str  # Where the command runs.
    workspace: str
    #: False gives each path as it is, with its random parts.
    hides_random_parts: bool = True

    def whole(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))

    def shown(self, path: str) -> str:
        whole = self.whole(path)
        if not self.hides_random_parts:
            return self._from_workspace(whole)
        folder = self._temporary_folder(f"{whole}/")
        shown = TEMPORARY + whole[len(folder) :] if folder else self._from_workspace(whole)
        return _RANDOM_WORD.sub("", shown)

    def _from_workspace(self, whole: str) -> str:
        """The path relative to the workspace, unless it is far from there, as /usr/src is."""
        if whole.startswith(f"{self.workspace}/"):
            return whole[len(self.workspace) + 1 :]
        is_far = os.path.commonpath([whole, self.workspace]) == "/"
        return whole if is_far else os.path.relpath(whole, self.workspace)

    def _temporary_folder(self, path: str) -> str | None:
        """The start of the path that another build would not have. The workspace is never in it."""
        workspace = f"{self.workspace}/"
        if (found := _RANDOM_FOLDER.match(path)) and not workspace.startswith(found[0]):
            return found[0]
        if path.startswith(workspace):
            return None
        named = (os.environ.get(name, "/tmp").rstrip("/") for name in _TEMPORARY_VARIABLES)
        for root in (*named, "/tmp", "/var/tmp"):
            if path.startswith(f"{root}/"):
                first, _, rest = path[len(root) + 1 :].partition("/")
                is_file = not rest and os.path.splitext(first)[1]
                folder = f"{root}/" if is_file else f"{root}/{first}/"
                return None if not is_file and workspace.startswith(folder) else folder
        return None
