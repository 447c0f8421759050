"""The readers of /proc, on a real process."""

import os
import shutil
import signal
import subprocess

from yurt.base import procfs


def test_a_process_with_an_odd_name_is_read_until_it_has_gone(tmp_path):
    program = shutil.copy("/bin/sh", tmp_path / "a) T 1 (b")
    argv = [str(program), "-c", "kill -STOP $$", ""]
    with (tmp_path / "file").open("wb", buffering=0) as file:
        file.write(b"abc")
        child = subprocess.Popen(argv, cwd=tmp_path, env={"A": "b=c"}, stdout=file)
    pid = child.pid
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
    try:
        assert (procfs.is_stopped(pid), procfs.parent_of(pid)) == (True, os.getpid())
        assert (procfs.program_of(pid), procfs.folder_of(pid)) == (argv[0], str(tmp_path))
        assert (procfs.arguments_of(pid), procfs.environment_of(pid)) == (argv, {"A": "b=c"})
        assert procfs.descriptor_info(pid, 1).position == 3
        assert file.name in procfs.open_files(pid)
        assert pid in procfs.all_pids()
    finally:
        child.send_signal(signal.SIGKILL)
        child.wait()
    assert (procfs.stat_of(pid), procfs.parent_of(pid), procfs.exists(pid)) == (None, 0, False)
    assert (list(procfs.open_files(pid)), procfs.status_field(pid, "VmHWM")) == ([], 0)
