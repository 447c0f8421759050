import asyncio
import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from yurt.base.errors import InputError, Say
from yurt.cli import options, terminal
from yurt.cli.client import sherpa_option, token_option
from yurt.config.load import load
from yurt.config.locate import nearest_file
from yurt.config.project import Project
from yurt.model.engines import NOMAD
from yurt.net.addresses import base_url
from yurt.scaling.groups.scaler import ScalerOptions
from yurt.server.serve import ServerOptions, serve
from yurt.store.logs import harmless
from yurt.store.store import Store

_LEVELS = ("debug", "info", "warn", "error", "fatal")
_INSTEAD = {
    "storage_consul_enabled": "leave it out, and use 'yurt policy import' to fill Nomad Variables",
    "telemetry_statsd_address": "have Prometheus scrape /metrics",
    "telemetry_statsite_address": "have Prometheus scrape /metrics",
    "debug_enabled": "there is no Go profiler here; --log-level=debug gives every decision",
}


def _parse_listen(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise ValueError(f"'{text}' is not HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)


@click.command("serve")
@click.option(
    "--listen",
    type=options.Parsed("HOST:PORT", _parse_listen),
    help="The address to listen on. Default: 127.0.0.1:8000.",
)
@token_option("A secret that every caller must send. Better given as $YURT_TOKEN.")
@click.option("--allow-anonymous", is_flag=True, help="Answer anyone, with no token.")
@click.option(
    "--allow-host",
    metavar="NAME",
    multiple=True,
    help="A name by which browsers reach a server with no token.",
)
@click.option("--dry-run", is_flag=True, help="Decide and log, but start, stop and scale nothing.")
@options.file
@options.var
@options.consul
@options.engine_flags
@sherpa_option("autoscaler-enabled", bool, "Scale Nomad's job groups by their policies.")
@sherpa_option(
    "autoscaler-evaluation-interval",
    click.FloatRange(0.1, 86400),
    "Seconds. Default: 60; for pools, or with scaling blocks, 10.",
)
@sherpa_option("autoscaler-num-threads", click.IntRange(1))
@sherpa_option("policy-engine-api-enabled", bool)
@sherpa_option(
    "policy-engine-nomad-meta-enabled", bool, "Take policies from group meta, not from the API."
)
@sherpa_option(
    "policy-engine-nomad-scaling-enabled", bool, "Take policies from groups' scaling blocks too."
)
@sherpa_option(
    "policy-engine-strict-checking-enabled",
    bool,
    "Refuse a request to scale that the group's policy does not allow. Default: true.",
)
@sherpa_option(
    "metric-provider-prometheus-addr", str, "The Prometheus that answers the queries of policies."
)
@sherpa_option("bind-addr")
@sherpa_option("bind-port", click.IntRange(0, 65535))
@sherpa_option("tls-cert-path", str, "Serve HTTPS with this certificate.")
@sherpa_option("tls-cert-key-path", str, "The certificate's key.")
@sherpa_option("cluster-name", str, "Servers with one name share a leader and policies.")
@sherpa_option(
    "cluster-advertise-addr", str, "Where standbys send requests while this server leads."
)
@sherpa_option(
    "log-level", click.Choice(_LEVELS, case_sensitive=False), "debug gives every decision."
)
@sherpa_option("log-format", click.Choice(["auto", "human", "zerolog"], case_sensitive=False))
@sherpa_option("log-use-color", bool)
@sherpa_option("log-enable-dev", bool)
@sherpa_option("ui", bool)
@sherpa_option("telemetry-prometheus", bool)
@sherpa_option("telemetry-statsd-address")
@sherpa_option("telemetry-statsite-address")
@sherpa_option("storage-consul-enabled", bool)
@sherpa_option("storage-consul-path")
@sherpa_option("debug-enabled", bool)
def command(file: str | None, overrides: dict[str, str], **flags: Any) -> None:
    """Keep pools running, scale them, and serve the dashboard.

    Follows edits to the file, and needs none. Stopping it stops no member. With no token, it
    answers only you and root. It takes Sherpa's server flags and SHERPA_* variables.

    \b
    Examples:
      yurt serve
      yurt serve --engine nomad --autoscaler-enabled --policy-engine-nomad-meta-enabled
    """
    chosen = _server_options(flags)
    os.environ.pop("YURT_TOKEN", None)  # Members and agents without an image would inherit it.
    has_file = file or nearest_file()
    project = load(file, vars=overrides) if has_file else Project(name="", workspace=Path.cwd())
    wants_nomad = chosen.scaler.reads_jobs or (flags["autoscaler_enabled"] and not project.pools)
    if wants_nomad and chosen.engine.engine != NOMAD:
        raise InputError("to scale Nomad's job groups, add --engine nomad")
    say, detail = (_logger(level, flags) for level in ("info", "debug"))
    with Store() as store:
        asyncio.run(serve(store, project, chosen, say, detail))


def _server_options(flags: dict[str, Any]) -> ServerOptions:
    for name, instead in _INSTEAD.items():
        if flags[name]:
            raise InputError(f"--{name.replace('_', '-')} cannot be honoured: {instead}")
    pair = flags["tls_cert_path"], flags["tls_cert_key_path"]
    if any(pair) and not all(pair):
        raise InputError("--tls-cert-path and --tls-cert-key-path go together")
    port = 8000 if flags["bind_port"] is None else flags["bind_port"]
    host, port = flags["listen"] or (flags["bind_addr"] or "127.0.0.1", port)
    advertise = flags["cluster_advertise_addr"]
    return ServerOptions(
        host=host,
        port=port,
        engine=options.engine_options(**{name: flags[name] for name in options.ENGINE_FLAGS}),
        scaler=_scaler_options(flags),
        advertise=base_url(advertise, "https" if all(pair) else "http") if advertise else None,
        token=flags["token"],
        anonymous=flags["allow_anonymous"],
        host_names=flags["allow_host"],
        certificate=pair if all(pair) else None,
        dashboard=flags["ui"] is not False,
        consul=flags["consul"],
    )


def _scaler_options(flags: dict[str, Any]) -> ScalerOptions:
    by_api, by_meta = flags["policy_engine_api_enabled"], flags["policy_engine_nomad_meta_enabled"]
    if by_api and by_meta:
        raise InputError(
            "policies come from the API or from meta, not both; enable one policy engine"
        )
    return ScalerOptions(
        autoscale=bool(flags["autoscaler_enabled"]),
        dry_run=flags["dry_run"],
        interval=flags["autoscaler_evaluation_interval"],
        source="meta" if by_meta else "none" if by_api is False else "api",
        reads_blocks=bool(flags["policy_engine_nomad_scaling_enabled"]),
        strict=flags["policy_engine_strict_checking_enabled"] is not False,
        threads=flags["autoscaler_num_threads"] or 3,
        cluster=re.sub(r"[^A-Za-z0-9_-]", "~", flags["cluster_name"] or "default")[:64],
        prometheus=flags["metric_provider_prometheus_addr"],
    )


def _logger(level: str, flags: dict[str, Any]) -> Say:
    # The server's few lines are all worth a warning, so only `debug` changes how many there are.
    if level == "debug" and flags["log_level"] != "debug":
        return lambda _: None
    if flags["log_format"] == "zerolog":
        return lambda message: terminal.tell(
            json.dumps({"level": level, "time": datetime.now(UTC).isoformat(), "message": message})
        )
    return lambda message: terminal.tell(f"{datetime.now():%Y-%m-%d %H:%M:%S} {harmless(message)}")
