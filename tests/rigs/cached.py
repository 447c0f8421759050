"""Cached jobs, and what became of them."""

import json
import os
import stat

COPY = {"inputs": ["in"], "outputs": ["out"], "cache": True, "run": "rm -rf out; cp -a in out"}


def file(top=None, **jobs):
    return json.dumps({"jobs": jobs} | (top or {}))


def tree(folder):
    found = {}
    for path in folder.rglob("*"):
        mode = path.lstat().st_mode
        content = (
            os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
        )
        found[str(path.relative_to(folder))] = mode, content
    return found


def miss(result):
    job = result.job("a")
    assert (job.status, job.cached) == ("succeeded", not job.attempts)
    return job.cache_miss


def git(work, script):
    """Run git commands, and others, with a name to commit under."""
    author = "export GIT_{AUTHOR,COMMITTER}_NAME=t GIT_{AUTHOR,COMMITTER}_EMAIL=t@example.org"
    done = work.shell(f"set -e; {author}; git init -q -b main; {script}")
    assert done.returncode == 0, done.stdout
