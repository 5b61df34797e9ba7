from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Signed(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: int
    def __init__(self, value: _Optional[int] = ...) -> None: ...

class Unsigned(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: int
    def __init__(self, value: _Optional[int] = ...) -> None: ...

class Configure(_message.Message):
    __slots__ = ("runtime_name", "runtime_version")
    RUNTIME_NAME_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_VERSION_FIELD_NUMBER: _ClassVar[int]
    runtime_name: str
    runtime_version: str
    def __init__(self, runtime_name: _Optional[str] = ..., runtime_version: _Optional[str] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("pod", "container", "wanted")
    POD_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    pod: Pod
    container: Container
    wanted: Resources
    def __init__(self, pod: _Optional[_Union[Pod, _Mapping]] = ..., container: _Optional[_Union[Container, _Mapping]] = ..., wanted: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("pods", "containers")
    PODS_FIELD_NUMBER: _ClassVar[int]
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    pods: _containers.RepeatedCompositeFieldContainer[Pod]
    containers: _containers.RepeatedCompositeFieldContainer[Container]
    def __init__(self, pods: _Optional[_Iterable[_Union[Pod, _Mapping]]] = ..., containers: _Optional[_Iterable[_Union[Container, _Mapping]]] = ...) -> None: ...

class CreateReply(_message.Message):
    __slots__ = ("adjust", "updates")
    ADJUST_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    adjust: Adjustment
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    def __init__(self, adjust: _Optional[_Union[Adjustment, _Mapping]] = ..., updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ...) -> None: ...

class UpdatesReply(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ...) -> None: ...

class Pod(_message.Message):
    __slots__ = ("id", "name", "uid", "namespace", "labels", "annotations", "runtime_handler", "linux", "pid")
    class Namespace(_message.Message):
        __slots__ = ("type", "path")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        PATH_FIELD_NUMBER: _ClassVar[int]
        type: str
        path: str
        def __init__(self, type: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...
    class Linux(_message.Message):
        __slots__ = ("overhead", "totals", "cgroup_parent", "namespaces")
        OVERHEAD_FIELD_NUMBER: _ClassVar[int]
        TOTALS_FIELD_NUMBER: _ClassVar[int]
        CGROUP_PARENT_FIELD_NUMBER: _ClassVar[int]
        NAMESPACES_FIELD_NUMBER: _ClassVar[int]
        overhead: Resources
        totals: Resources
        cgroup_parent: str
        namespaces: _containers.RepeatedCompositeFieldContainer[Pod.Namespace]
        def __init__(self, overhead: _Optional[_Union[Resources, _Mapping]] = ..., totals: _Optional[_Union[Resources, _Mapping]] = ..., cgroup_parent: _Optional[str] = ..., namespaces: _Optional[_Iterable[_Union[Pod.Namespace, _Mapping]]] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AnnotationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_HANDLER_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    uid: str
    namespace: str
    labels: _containers.ScalarMap[str, str]
    annotations: _containers.ScalarMap[str, str]
    runtime_handler: str
    linux: Pod.Linux
    pid: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., uid: _Optional[str] = ..., namespace: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., annotations: _Optional[_Mapping[str, str]] = ..., runtime_handler: _Optional[str] = ..., linux: _Optional[_Union[Pod.Linux, _Mapping]] = ..., pid: _Optional[int] = ...) -> None: ...

class Container(_message.Message):
    __slots__ = ("id", "pod_id", "name", "state", "annotations", "variables", "mounts", "linux", "cdi_devices")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Container.State]
        CREATED: _ClassVar[Container.State]
        PAUSED: _ClassVar[Container.State]
        RUNNING: _ClassVar[Container.State]
        STOPPED: _ClassVar[Container.State]
    UNKNOWN: Container.State
    CREATED: Container.State
    PAUSED: Container.State
    RUNNING: Container.State
    STOPPED: Container.State
    class Linux(_message.Message):
        __slots__ = ("namespaces", "devices", "resources", "cgroups_path")
        NAMESPACES_FIELD_NUMBER: _ClassVar[int]
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        CGROUPS_PATH_FIELD_NUMBER: _ClassVar[int]
        namespaces: _containers.RepeatedCompositeFieldContainer[Pod.Namespace]
        devices: _containers.RepeatedCompositeFieldContainer[Device]
        resources: Resources
        cgroups_path: str
        def __init__(self, namespaces: _Optional[_Iterable[_Union[Pod.Namespace, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., resources: _Optional[_Union[Resources, _Mapping]] = ..., cgroups_path: _Optional[str] = ...) -> None: ...
    class Annotation(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class CdiDevice(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    POD_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    CDI_DEVICES_FIELD_NUMBER: _ClassVar[int]
    id: str
    pod_id: str
    name: str
    state: Container.State
    annotations: _containers.RepeatedScalarFieldContainer[bytes]
    variables: _containers.RepeatedScalarFieldContainer[bytes]
    mounts: _containers.RepeatedScalarFieldContainer[bytes]
    linux: Container.Linux
    cdi_devices: _containers.RepeatedCompositeFieldContainer[Container.CdiDevice]
    def __init__(self, id: _Optional[str] = ..., pod_id: _Optional[str] = ..., name: _Optional[str] = ..., state: _Optional[_Union[Container.State, str]] = ..., annotations: _Optional[_Iterable[bytes]] = ..., variables: _Optional[_Iterable[bytes]] = ..., mounts: _Optional[_Iterable[bytes]] = ..., linux: _Optional[_Union[Container.Linux, _Mapping]] = ..., cdi_devices: _Optional[_Iterable[_Union[Container.CdiDevice, _Mapping]]] = ...) -> None: ...

class Resources(_message.Message):
    __slots__ = ("memory", "cpu", "huge_pages", "unified", "device_rules")
    class Memory(_message.Message):
        __slots__ = ("limit",)
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        limit: Signed
        def __init__(self, limit: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...
    class Cpu(_message.Message):
        __slots__ = ("shares", "quota", "period", "cpus", "mems")
        SHARES_FIELD_NUMBER: _ClassVar[int]
        QUOTA_FIELD_NUMBER: _ClassVar[int]
        PERIOD_FIELD_NUMBER: _ClassVar[int]
        CPUS_FIELD_NUMBER: _ClassVar[int]
        MEMS_FIELD_NUMBER: _ClassVar[int]
        shares: Unsigned
        quota: Signed
        period: Unsigned
        cpus: str
        mems: str
        def __init__(self, shares: _Optional[_Union[Unsigned, _Mapping]] = ..., quota: _Optional[_Union[Signed, _Mapping]] = ..., period: _Optional[_Union[Unsigned, _Mapping]] = ..., cpus: _Optional[str] = ..., mems: _Optional[str] = ...) -> None: ...
    class HugePages(_message.Message):
        __slots__ = ("page_size", "limit")
        PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        page_size: str
        limit: int
        def __init__(self, page_size: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...
    class DeviceRule(_message.Message):
        __slots__ = ("allow", "type", "major", "minor")
        ALLOW_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        MAJOR_FIELD_NUMBER: _ClassVar[int]
        MINOR_FIELD_NUMBER: _ClassVar[int]
        allow: bool
        type: str
        major: Signed
        minor: Signed
        def __init__(self, allow: _Optional[bool] = ..., type: _Optional[str] = ..., major: _Optional[_Union[Signed, _Mapping]] = ..., minor: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...
    class UnifiedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    HUGE_PAGES_FIELD_NUMBER: _ClassVar[int]
    UNIFIED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_RULES_FIELD_NUMBER: _ClassVar[int]
    memory: Resources.Memory
    cpu: Resources.Cpu
    huge_pages: _containers.RepeatedCompositeFieldContainer[Resources.HugePages]
    unified: _containers.ScalarMap[str, str]
    device_rules: _containers.RepeatedCompositeFieldContainer[Resources.DeviceRule]
    def __init__(self, memory: _Optional[_Union[Resources.Memory, _Mapping]] = ..., cpu: _Optional[_Union[Resources.Cpu, _Mapping]] = ..., huge_pages: _Optional[_Iterable[_Union[Resources.HugePages, _Mapping]]] = ..., unified: _Optional[_Mapping[str, str]] = ..., device_rules: _Optional[_Iterable[_Union[Resources.DeviceRule, _Mapping]]] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("path", "type", "major", "minor", "mode", "uid", "gid")
    PATH_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MAJOR_FIELD_NUMBER: _ClassVar[int]
    MINOR_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    GID_FIELD_NUMBER: _ClassVar[int]
    path: str
    type: str
    major: int
    minor: int
    mode: Unsigned
    uid: Unsigned
    gid: Unsigned
    def __init__(self, path: _Optional[str] = ..., type: _Optional[str] = ..., major: _Optional[int] = ..., minor: _Optional[int] = ..., mode: _Optional[_Union[Unsigned, _Mapping]] = ..., uid: _Optional[_Union[Unsigned, _Mapping]] = ..., gid: _Optional[_Union[Unsigned, _Mapping]] = ...) -> None: ...

class MemoryPolicy(_message.Message):
    __slots__ = ("mode", "nodes")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DEFAULT: _ClassVar[MemoryPolicy.Mode]
        PREFERRED: _ClassVar[MemoryPolicy.Mode]
        BIND: _ClassVar[MemoryPolicy.Mode]
        INTERLEAVE: _ClassVar[MemoryPolicy.Mode]
        PREFERRED_MANY: _ClassVar[MemoryPolicy.Mode]
    DEFAULT: MemoryPolicy.Mode
    PREFERRED: MemoryPolicy.Mode
    BIND: MemoryPolicy.Mode
    INTERLEAVE: MemoryPolicy.Mode
    PREFERRED_MANY: MemoryPolicy.Mode
    MODE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    mode: MemoryPolicy.Mode
    nodes: str
    def __init__(self, mode: _Optional[_Union[MemoryPolicy.Mode, str]] = ..., nodes: _Optional[str] = ...) -> None: ...

class Adjustment(_message.Message):
    __slots__ = ("mounts", "variables", "linux", "rlimits")
    class Linux(_message.Message):
        __slots__ = ("devices", "resources", "memory_policy")
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        MEMORY_POLICY_FIELD_NUMBER: _ClassVar[int]
        devices: _containers.RepeatedCompositeFieldContainer[Device]
        resources: Resources
        memory_policy: MemoryPolicy
        def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., resources: _Optional[_Union[Resources, _Mapping]] = ..., memory_policy: _Optional[_Union[MemoryPolicy, _Mapping]] = ...) -> None: ...
    class Rlimit(_message.Message):
        __slots__ = ("type", "hard", "soft")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        HARD_FIELD_NUMBER: _ClassVar[int]
        SOFT_FIELD_NUMBER: _ClassVar[int]
        type: str
        hard: int
        soft: int
        def __init__(self, type: _Optional[str] = ..., hard: _Optional[int] = ..., soft: _Optional[int] = ...) -> None: ...
    class Mount(_message.Message):
        __slots__ = ("destination", "type", "source", "options")
        DESTINATION_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        OPTIONS_FIELD_NUMBER: _ClassVar[int]
        destination: str
        type: str
        source: str
        options: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, destination: _Optional[str] = ..., type: _Optional[str] = ..., source: _Optional[str] = ..., options: _Optional[_Iterable[str]] = ...) -> None: ...
    class Variable(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: str
        def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    RLIMITS_FIELD_NUMBER: _ClassVar[int]
    mounts: _containers.RepeatedCompositeFieldContainer[Adjustment.Mount]
    variables: _containers.RepeatedCompositeFieldContainer[Adjustment.Variable]
    linux: Adjustment.Linux
    rlimits: _containers.RepeatedCompositeFieldContainer[Adjustment.Rlimit]
    def __init__(self, mounts: _Optional[_Iterable[_Union[Adjustment.Mount, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[Adjustment.Variable, _Mapping]]] = ..., linux: _Optional[_Union[Adjustment.Linux, _Mapping]] = ..., rlimits: _Optional[_Iterable[_Union[Adjustment.Rlimit, _Mapping]]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("container_id", "linux", "ignore_failure")
    class Linux(_message.Message):
        __slots__ = ("resources",)
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        resources: Resources
        def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
    CONTAINER_ID_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FAILURE_FIELD_NUMBER: _ClassVar[int]
    container_id: str
    linux: Update.Linux
    ignore_failure: bool
    def __init__(self, container_id: _Optional[str] = ..., linux: _Optional[_Union[Update.Linux, _Mapping]] = ..., ignore_failure: _Optional[bool] = ...) -> None: ...
