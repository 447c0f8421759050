"""For the one test that has yet to move to `JobSizer`."""

from yurt.sizing.job_sizer import JobSizer


class Learning(JobSizer):
    def __init__(self, sizes: None, project: str) -> None:
        super().__init__()
