import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from yurt.base.errors import InputError
from yurt.base.faults import fault_at
from yurt.base.text import decode, read_text
from yurt.base.units import MIB, counted, format_size
from yurt.cli import options, terminal
from yurt.cli.client import with_client
from yurt.model.scaling import ScalingPolicy, Usage
from yurt.scaling.groups.sherpa_client import SherpaClient
from yurt.scaling.groups.sherpa_policies import parse_job_policy, policy_json
from yurt.store.logs import harmless

group_option = click.option(
    "--policy-group-name", "group", metavar="GROUP", help="Only this group of the job."
)


@click.group("policy")
def command() -> None:
    """Manage the scaling policies of Nomad's job groups.

    It takes the arguments of Sherpa's command.

    \b
    Examples:
      yurt policy init > web.json
      yurt policy write shop web.json --policy-group-name web
      yurt policy list
      yurt policy read shop
      yurt policy delete shop
    """


@command.command()
def init() -> None:
    """Print a group's policy to start from."""
    usage = Usage(out_above=75, in_below=30)
    policy = ScalingPolicy(
        min=4, max=16, cooldown=120, step_out=2, step_in=2, cpu=usage, memory=usage
    )
    terminal.print_json(policy_json(policy))


@command.command("list")
@options.as_json
@with_client
def list_all(client: SherpaClient, as_json: bool) -> None:
    """List every policy."""
    policies = client.policies()
    if as_json:
        terminal.print_json(policies)
        return
    keys = ("Enabled", "MinCount", "MaxCount", "Cooldown", "ScaleInCount", "ScaleOutCount")
    rows = [
        [harmless(f"{job}:{group}"), *(json.dumps(policy[key]) for key in keys)]
        for job, groups in policies.items()
        for group, policy in groups.items()
    ]
    terminal.say(terminal.columns([["Job:Group", *keys], *rows]) if rows else "no policies")


@command.command()
@click.argument("job")
@group_option
@with_client
def read(client: SherpaClient, job: str, group: str | None) -> None:
    """Print a job's policy, as 'write' takes it."""
    terminal.print_json(client.policy("GET", job, group))


@command.command()
@click.argument("job")
@click.argument("file")
@group_option
@with_client
def write(client: SherpaClient, job: str, file: str, group: str | None) -> None:
    """Set a job's policy from a JSON file, or from stdin with -."""
    body = read_json(file)
    values = body.values() if isinstance(body, dict) else ()
    if group is None and not all(isinstance(value, dict) for value in values):
        raise InputError(
            f"{file} looks like one group's policy; name the group with --policy-group-name"
        )
    client.policy("POST", job, group, body)
    terminal.say(f"wrote the policy of {job}" + (f":{group}" if group else ""))


@command.command()
@click.argument("job")
@group_option
@with_client
def delete(client: SherpaClient, job: str, group: str | None) -> None:
    """Delete a job's policy."""
    client.policy("DELETE", job, group)
    terminal.say(f"deleted the policy of {job}" + (f":{group}" if group else ""))


@command.command("import")
@click.argument("source")
@with_client
def import_all(client: SherpaClient, source: str) -> None:
    """Take over policies from a running Sherpa's URL, or a file of its /v1/policies.

    Nothing is written unless all are valid.
    """
    if source.startswith(("http://", "https://")):
        policies = SherpaClient(source.removesuffix("/v1/policies"), client.tls).policies()
    else:
        policies = read_json(source)
    if not isinstance(policies, dict):
        raise InputError(f"{source} is not a JSON object with a key for each job")
    for job, groups in policies.items():
        try:
            parse_job_policy(groups)
        except ValueError as error:
            raise InputError(f"nothing was imported: {job}: {error}") from None
    for job, groups in policies.items():
        client.policy("POST", job, None, groups)
    count = sum(map(len, policies.values()))
    terminal.say(f"imported {counted(count, 'group')} of {counted(len(policies), 'job')}")


def read_json(file: str) -> Any:
    limit = 64 * MIB
    if file != "-":
        text = read_text(Path(file), limit=limit, may_be_pipe=True)
    elif len(data := sys.stdin.buffer.read(limit + 1)) > limit:
        raise InputError(f"the input is larger than the limit of {format_size(limit)}")
    else:
        text = decode(data, file)
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise fault_at(file, error.lineno, f"not valid JSON: {_explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON: {error}") from None


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "it is empty"
    if before.endswith(",") and after.startswith(("}", "]")):
        return f"remove the comma before {after[0]}"
    if after.startswith(("//", "/*", "#")):
        return "it can have no comments"
    found = repr(after.splitlines()[0][:30]) if after else "its end"
    return f"{error.msg.removesuffix(' at').lower()} at {found}"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key '{key}' is there twice; remove one")
    return dict(pairs)
