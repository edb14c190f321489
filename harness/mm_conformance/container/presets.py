"""What each vendor's devices need from `docker run`."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mm_conformance.container.flags import Flag
from mm_conformance.container.options import create_options, gpu_request, host_path


@dataclass(frozen=True)
class Preset:
    # Device nodes, as glob patterns. Each must match, and all its matches are passed.
    nodes: tuple[str, ...] = ()
    # Where a container runtime passes the devices: one of these shows that there are any.
    signs: tuple[str, ...] = ()
    # Mounted read-only where the host has them.
    driver_files: tuple[str, ...] = ()
    flags: tuple[Flag, ...] = ()
    # Passed on where they are set.
    variables: tuple[str, ...] = ()
    # What the vendor's entrypoint or login shell would have done.
    setup: str = ""


_SYS_NICE = Flag("--cap-add", "SYS_NICE")
_SPYRE_SETUP = """\
mkdir -p ~ && cp -n /home/*/.senlib.json ~ 2>/dev/null || true
[ ! -f /etc/profile.d/ibm-aiu-setup.sh ] || . /etc/profile.d/ibm-aiu-setup.sh || true
"""
_NVIDIAS_CHOICE = "NVIDIA_VISIBLE_DEVICES"

PRESETS = {
    "cpu": Preset(
        flags=(_SYS_NICE,),
        variables=("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND", "OMP_NUM_THREADS"),
    ),
    "cuda": Preset(
        signs=("/dev/nvidiactl", "/dev/dxg", "/proc/driver/nvidia"),
        flags=(Flag("--gpus", "all"),),
        variables=("CUDA_VISIBLE_DEVICES",),
    ),
    "rocm": Preset(
        nodes=("/dev/kfd", "/dev/dri"),
        flags=(
            Flag("--security-opt", "seccomp=unconfined"),
            Flag("--cap-add", "SYS_PTRACE"),
            Flag("--ipc", "host"),
        ),
        variables=("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    ),
    "xpu": Preset(
        nodes=("/dev/dri",), driver_files=("/dev/dri/by-path",), variables=("ZE_AFFINITY_MASK",)
    ),
    "gaudi": Preset(
        signs=("/dev/accel/accel*", "/dev/hl*"),
        flags=(
            Flag("--runtime", "habana"),
            _SYS_NICE,
            Flag("--env", "HABANA_VISIBLE_DEVICES=all"),
            # The image's own folder for them is root's.
            Flag("--env", "HABANA_LOGS=/tmp/habana_logs"),
        ),
        variables=("HABANA_VISIBLE_DEVICES",),
    ),
    "ascend": Preset(
        nodes=("/dev/davinci[0-9]*", "/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"),
        driver_files=(
            "/usr/local/dcmi",
            "/usr/local/bin/npu-smi",
            "/usr/local/Ascend/driver/lib64",
            "/usr/local/Ascend/driver/version.info",
            "/etc/ascend_install.info",
        ),
        variables=("ASCEND_RT_VISIBLE_DEVICES",),
    ),
    "spyre": Preset(nodes=("/dev/vfio",), setup=_SPYRE_SETUP),
    "qaic": Preset(nodes=("/dev/accel/accel*",), variables=("QEFF_HOME",)),
    "tpu": Preset(
        signs=("/dev/vfio/[0-9]*", "/dev/accel[0-9]*"),
        flags=(Flag("--privileged"), Flag("--network", "host")),
        variables=("TPU_VISIBLE_CHIPS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"),
    ),
    "neuron": Preset(
        nodes=("/dev/neuron[0-9]*",),
        flags=(Flag("--cap-add", "IPC_LOCK"),),
        variables=("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"),
    ),
    "none": Preset(),
}
# torch's names for devices.
_ALIASES = {"hpu": "gaudi", "npu": "ascend", "hip": "rocm"}


def preset_for(device: str) -> str | None:
    kind = device.partition(":")[0].lower()
    kind = _ALIASES.get(kind, kind)
    return kind if kind in PRESETS else None


def missing_device(name: str, root: Path) -> str | None:
    """What the preset needs and the host lacks."""
    preset = PRESETS[name]
    has_driver = name == "cuda" and shutil.which("nvidia-smi")
    if preset.signs and not has_driver and not any(_find(sign, root) for sign in preset.signs):
        return preset.signs[0]
    return next((node for node in preset.nodes if not _find(node, root)), None)


def preset_flags(
    name: str, own: Sequence[Flag], environ: Mapping[str, str], root: Path, *, with_groups: bool
) -> Iterator[Flag]:
    """The preset's flags, less the devices among which the user's `own` flags have chosen.

    To a rootless daemon, the host's groups mean nothing.
    """
    preset = PRESETS[name]
    chosen = [path for flag in own if flag.name == "--device" and (path := host_path(flag))]
    for pattern in preset.nodes:
        if not any(path.match(pattern) or path.is_relative_to(pattern) for path in chosen):
            yield from (Flag("--device", node) for node in _find(pattern, root) or [pattern])
    # The image may not know the host's video and render groups, so they go by number.
    groups = {group for pattern in preset.nodes for group in _groups(pattern, root)}
    yield from (Flag("--group-add", str(group)) for group in sorted(groups - {0}) if with_groups)
    for file in preset.driver_files:
        if _find(file, root):
            yield Flag("--volume", f"{file}:{file}:ro")
    has_gpus = any(
        flag.name == "--gpus" or (flag.name == "--device" and not host_path(flag)) for flag in own
    )
    # The daemon would overwrite that variable with what --gpus says.
    variables = {**environ, **create_options(own, environ).get("environment", {})}
    cards = variables.get(_NVIDIAS_CHOICE, "all")
    for flag in preset.flags:
        if flag.name == "--gpus" and not has_gpus:
            yield (
                flag if cards in ("all", "void", "none", "") else Flag("--gpus", f"device={cards}")
            )
        elif flag.name == "--ipc" and any(each.name == "--shm-size" for each in own):
            continue
        elif flag.name != "--gpus":
            yield flag


def for_podman(flags: Sequence[Flag]) -> Iterator[Flag]:
    """Its Docker API ignores --gpus, and takes the same cards by their CDI names."""
    for flag in flags:
        if flag.name != "--gpus":
            yield flag
            continue
        request = gpu_request(flag.value or "")
        cards = ["all"] if request.count < 0 else request.device_ids or range(request.count)
        yield from (Flag("--device", f"nvidia.com/gpu={card}") for card in cards)


def _find(pattern: str, root: Path) -> list[str]:
    return sorted(
        str(PurePosixPath("/", path.relative_to(root))) for path in root.glob(pattern[1:])
    )


def _groups(pattern: str, root: Path) -> Iterator[int]:
    for path in root.glob(pattern[1:]):
        for node in path.iterdir() if path.is_dir() else [path]:
            if node.exists() and not node.is_dir():
                yield node.stat().st_gid
