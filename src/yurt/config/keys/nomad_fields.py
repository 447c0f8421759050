"""The fields of a job in Nomad's API, from 1.8 to 2.0."""

from functools import cache
from typing import Any

from msgspec import Struct

from yurt.config.keys.workers import merge_json

# Each field is NAME[/its name in HCL][:the object that it holds, or a list of; with *, a map of].
# What lies below a field with no object is free-form, or too rare to list.
_PLACEMENT = "Constraints:constraint Affinities/affinity:affinity"
_OBJECTS = {
    "job": f"""
        ID Name Type Region Namespace Priority AllAtOnce Datacenters NodePool {_PLACEMENT}
        TaskGroups/group:group Update:update Multiregion Spreads:spread Periodic
        ParameterizedJob/parameterized Reschedule:reschedule Migrate:migrate Meta UI Stop
        ConsulToken ConsulNamespace VaultToken VaultNamespace NomadTokenID ParentID Payload
        Dispatched DispatchIdempotencyToken Status StatusDescription Stable Version VersionTag
        SubmitTime CreateIndex ModifyIndex JobModifyIndex Job""",
    "group": f"""
        Name Count {_PLACEMENT} Tasks:task Spreads:spread Volumes:*volume
        RestartPolicy/restart:restart ReschedulePolicy/reschedule:reschedule Disconnect:disconnect
        EphemeralDisk:disk Update:update Migrate:migrate Networks:network Meta Services:service
        ShutdownDelay StopAfterClientDisconnect MaxClientDisconnect PreventRescheduleOnLost
        MaxRunDuration Scaling Consul:consul""",
    "task": f"""
        Name Driver User Lifecycle:lifecycle Config {_PLACEMENT} Env Meta Services:service
        Resources:resources RestartPolicy/restart:restart KillTimeout KillSignal ShutdownDelay
        LogConfig/logs:logs Artifacts:artifact Vault:vault Consul:consul Templates:template
        DispatchPayload VolumeMounts:mount CSIPluginConfig/csi_plugin Leader Kind
        ScalingPolicies/scaling Identity:identity Identities:identity Actions Schedule
        Secrets:secret""",
    "resources": """
        CPU Cores MemoryMB/memory MemoryMaxMB/memory_max DiskMB/disk SecretsMB/secrets IOPS NUMA
        Networks:network Devices:device""",
    "device": f"Name Count {_PLACEMENT}",
    "constraint": "LTarget/attribute RTarget/value Operand/operator",
    "affinity": "LTarget/attribute RTarget/value Operand/operator Weight",
    "spread": "Attribute Weight SpreadTarget/target:target",
    "target": "Value Percent",
    "volume": "Name Type Source ReadOnly Sticky AccessMode AttachmentMode MountOptions PerAlloc",
    "mount": "Volume Destination ReadOnly PropagationMode SELinuxLabel",
    "restart": "Attempts Interval Delay Mode RenderTemplates",
    "reschedule": "Attempts Interval Delay DelayFunction MaxDelay Unlimited",
    "disconnect": "LostAfter StopOnClientAfter Replace Reconcile",
    "disk": "SizeMB/size Sticky Migrate",
    "migrate": "MaxParallel HealthCheck MinHealthyTime HealthyDeadline",
    "update": """
        MaxParallel HealthCheck MinHealthyTime HealthyDeadline ProgressDeadline Stagger Canary
        AutoRevert AutoPromote""",
    "network": """
        Mode Device CIDR IP Hostname MBits CNI DNS:dns ReservedPorts:port DynamicPorts/port:port""",
    "dns": "Servers Searches Options",
    "port": "Label Value/static To HostNetwork IgnoreCollision",
    "service": """
        Name Provider Cluster Kind Tags CanaryTags EnableTagOverride PortLabel/port Address
        AddressMode TaggedAddresses Checks:check CheckRestart Connect Meta CanaryMeta
        TaskName/task OnUpdate Identity:identity Weights""",
    "check": """
        Name Type Command Args Path Protocol Method Header Body PortLabel/port Expose AddressMode
        Advertise Interval Timeout InitialStatus TLSServerName TLSSkipVerify CheckRestart
        GRPCService GRPCUseTLS TaskName/task SuccessBeforePassing FailuresBeforeCritical
        FailuresBeforeWarning OnUpdate Notes""",
    "consul": "Namespace Cluster Partition",
    "lifecycle": "Hook Sidecar",
    "logs": "MaxFiles MaxFileSizeMB/max_file_size Enabled Disabled",
    "artifact": """
        GetterSource/source GetterOptions/options GetterHeaders/headers GetterMode/mode
        GetterInsecure/insecure RelativeDest/destination Chown""",
    "vault": """
        Role Policies Namespace Cluster Env DisableFile ChangeMode ChangeSignal
        AllowTokenExpiration""",
    "template": """
        SourcePath/source DestPath/destination EmbeddedTmpl/data ChangeMode ChangeScript
        ChangeSignal Splay Perms Uid Gid LeftDelim/left_delimiter RightDelim/right_delimiter
        Envvars/env VaultGrace Wait ErrMissingKey/error_on_missing_key Once""",
    "identity": """
        Name Audience/aud ChangeMode ChangeSignal Env File Filepath ServiceName TTL ExtraClaims""",
    "secret": "Name Provider Path Config Env",
}


class Field(Struct, frozen=True):
    name: str
    hcl_name: str
    holds: str
    is_map: bool


@cache
def fields_of(kind: str) -> dict[str, Field]:
    """An object's fields by their names in lower case, since Go ignores case in JSON keys."""
    fields = {}
    for word in _OBJECTS[kind].split():
        names, _, holds = word.partition(":")
        name, _, hcl_name = names.partition("/")
        fields[name.lower()] = Field(name, hcl_name, holds.lstrip("*"), holds.startswith("*"))
    return fields


def canonical(value: Any, kind: str = "job") -> Any:
    """A copy with each known key in the case that the API documents, so that it can be found."""
    if kind and isinstance(value, list):
        return [canonical(item, kind) for item in value]
    if not (kind and isinstance(value, dict)):
        return value
    respelt: dict[str, Any] = {}
    for key, inner in value.items():
        field = fields_of(kind).get(key.lower()) or Field(key, "", "", is_map=False)
        if field.is_map and isinstance(inner, dict):
            inner = {name: canonical(item, field.holds) for name, item in inner.items()}
        else:
            inner = canonical(inner, field.holds)
        respelt[field.name] = merge_json(respelt.get(field.name), inner)
    return respelt
