"""What to write in place of the keys of GitLab CI, GitHub Actions, Compose and Task."""


def _each(hints: dict[str, str]) -> dict[str, str]:
    return {key: hint for keys, hint in hints.items() for key in keys.split()}


_ORDER = "order jobs with 'needs'; there are no stages"
_ANCHOR = "share keys through a named 'worker', or a YAML anchor under a top-level 'x-' key"
_SCRIPT = "write the commands under 'run: |', one on each line"

RUN_KEYS = ("script", "steps", "cmds", "cmd", "command", "commands")
IN_JOB = _each(
    {
        " ".join(RUN_KEYS): _SCRIPT,
        "before_script": "put those commands at the start of 'run'",
        "after_script defer": "make it a job that 'needs' this one, with 'when: always'",
        "deps dependencies depends_on": "list the jobs that must succeed first under 'needs'",
        "artifacts generates": "list the paths that it makes under 'outputs'",
        "sources": "list the paths that it reads under 'inputs', and add 'cache: true' to skip it",
        "variables": "write them under 'env'",
        "vars": "'vars' stands at the top level; for one job, use 'env'",
        "stage": _ORDER,
        "runs-on tags": "name a 'worker', or give it 'image', 'memory', 'cpu' or 'constraints'",
        "container": "name it under 'image'",
        "strategy": "put 'matrix' and 'max_parallel' directly in the job",
        "parallel": "use 'matrix'",
        "if rules only except": "there are no conditions; use 'when', or test in the script",
        "continue-on-error ignore_error": "use 'allow_failure: true'",
        "timeout-minutes": "use 'timeout', with a unit, as in 10m",
        "working-directory cwd workdir": "use 'dir'",
        "resource_group concurrency": "use 'lock'",
        "desc summary name": "use 'description'",
        "dotenv": "use 'env_file'",
        "extends": _ANCHOR,
        "uses": f"actions cannot be used; {_SCRIPT}",
    }
)
IN_SERVICE = _each(
    {
        " ".join(RUN_KEYS): "use 'args' for its image's entry point, or 'run' in place of that",
        "entrypoint": "write it under 'run'",
        "depends_on needs": "services start together; have its script wait for the other",
        "credentials": "log in to the registry on the machine that pulls",
        "env_file": "write the variables under 'env', or name them under 'pass_env'",
        "environment variables": "write them under 'env'",
        "healthcheck options": "say how to tell that it is ready under 'ready'",
        "name": "use 'image'",
        "volumes": "a service keeps no data; use $YURT_DATA_DIR, or a pool",
    }
)
AT_TOP = _each(
    {
        "tasks": "put them under 'jobs'",
        "variables": "write them under 'env', or under 'vars' to set them with --var",
        "stages": _ORDER,
        "services": "put them in a job, or in a named worker that jobs share",
        "dotenv": "use 'env_file'",
        "name": "use 'project'",
        "version on workflow permissions": "yurt has no use for it; remove it",
        "image before_script defaults": _ANCHOR,
    }
)
