"""Lists the `docker run` flags that each vendor's devices need, as named presets."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mm_conformance.container.flags import DockerFlag
from mm_conformance.container.options import create_options, gpu_request, host_path


@dataclass(frozen=True)
class Preset:
    """What a container needs in order to use one vendor's devices."""

    nodes: tuple[str, ...] = ()
    """Glob patterns of device nodes. Each must match on the host, and all matches are passed in."""
    signs: tuple[str, ...] = ()
    """Glob patterns of which at least one matches on a host that has the devices. They serve the
    vendors whose container runtime passes the devices in.
    """
    driver_files: tuple[str, ...] = ()
    """The driver's files and folders, which are mounted read-only if the host has them."""
    flags: tuple[DockerFlag, ...] = ()
    variables: tuple[str, ...] = ()
    """The names of the environment variables that are passed in if the host sets them."""
    numbering: tuple[str, ...] = ()
    """Likewise, for the variables that choose cards by their numbers on the host."""
    setup: str = ""
    """Shell commands that do what the vendor's entrypoint or login shell would have done, or that
    let the vendor's libraries run as another user than root.
    """


_SYS_NICE = DockerFlag("--cap-add", "SYS_NICE")
_SPYRE_SETUP = """\
mkdir -p ~ && cp -n /home/*/.senlib.json ~ 2>/dev/null || true
[ ! -f /etc/profile.d/ibm-aiu-setup.sh ] || . /etc/profile.d/ibm-aiu-setup.sh || true
"""
# FlashInfer links and downloads the kernels of FP8 and NVFP4 experts inside its own package.
_CUDA_SETUP = """\
if cubins=$(python -c 'import flashinfer_cubin as f; print(*f.__path__)' 2>/dev/null); then
  find "$cubins" -type d -exec chmod a+rwx {} + || true
fi
"""
_NVIDIA_DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_CDI_GPU = "nvidia.com/gpu="

PRESETS = {
    "cpu": Preset(
        flags=(_SYS_NICE,),
        variables=("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND", "OMP_NUM_THREADS"),
    ),
    "cuda": Preset(
        signs=("/dev/nvidiactl", "/dev/dxg", "/proc/driver/nvidia"),
        flags=(DockerFlag("--gpus", "all"),),
        numbering=("CUDA_VISIBLE_DEVICES",),
        setup=_CUDA_SETUP,
    ),
    "rocm": Preset(
        nodes=("/dev/kfd", "/dev/dri"),
        flags=(
            DockerFlag("--security-opt", "seccomp=unconfined"),
            DockerFlag("--cap-add", "SYS_PTRACE"),
            DockerFlag("--ipc", "host"),
        ),
        numbering=("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    ),
    "xpu": Preset(
        nodes=("/dev/dri",), driver_files=("/dev/dri/by-path",), numbering=("ZE_AFFINITY_MASK",)
    ),
    "gaudi": Preset(
        signs=("/dev/accel/accel*", "/dev/hl*"),
        flags=(
            DockerFlag("--runtime", "habana"),
            _SYS_NICE,
            DockerFlag("--env", "HABANA_VISIBLE_DEVICES=all"),
            # Only root can write to the image's default folder for these logs.
            DockerFlag("--env", "HABANA_LOGS=/tmp/habana_logs"),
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
        numbering=("ASCEND_RT_VISIBLE_DEVICES",),
    ),
    "spyre": Preset(nodes=("/dev/vfio",), setup=_SPYRE_SETUP),
    "qaic": Preset(nodes=("/dev/accel/accel*",), variables=("QEFF_HOME",)),
    "tpu": Preset(
        signs=("/dev/vfio/[0-9]*", "/dev/accel[0-9]*"),
        flags=(DockerFlag("--privileged"), DockerFlag("--network", "host")),
        variables=("TPU_VISIBLE_CHIPS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"),
    ),
    "neuron": Preset(
        nodes=("/dev/neuron[0-9]*",),
        flags=(DockerFlag("--cap-add", "IPC_LOCK"),),
        variables=("NEURON_RT_NUM_CORES",),
        numbering=("NEURON_RT_VISIBLE_CORES",),
    ),
    "none": Preset(),
}
# The presets for the devices that torch calls by another name.
_ALIASES = {"hpu": "gaudi", "npu": "ascend", "hip": "rocm"}


def preset_for(device: str) -> str | None:
    """Return the name of the preset for a device such as `cuda:0`, or None if there is none."""
    kind = device.partition(":")[0].lower()
    kind = _ALIASES.get(kind, kind)
    return kind if kind in PRESETS else None


def missing_device(name: str, root: Path) -> str | None:
    """Return the pattern of a device that the preset `name` needs and the host lacks, or None.

    The device's files are looked for below `root`, which stands for the host's `/`.
    """
    preset = PRESETS[name]
    has_driver = name == "cuda" and shutil.which("nvidia-smi")
    if preset.signs and not has_driver and not any(_find(sign, root) for sign in preset.signs):
        return preset.signs[0]
    return next((node for node in preset.nodes if not _find(node, root)), None)


def preset_flags(
    name: str,
    own: Sequence[DockerFlag],
    environ: Mapping[str, str],
    root: Path,
    *,
    with_groups: bool,
) -> Iterator[DockerFlag]:
    """Yield the `docker run` flags that one vendor's devices need, as the preset `name` has them.

    The host's devices and driver files are looked up below `root`. Where the user's `own` flags, or
    NVIDIA_VISIBLE_DEVICES in `environ`, choose particular devices, the other devices of that kind
    are left out. `with_groups` adds the groups that own the devices, which a rootless daemon cannot
    use.
    """
    preset = PRESETS[name]
    chosen = [path for flag in own if flag.name == "--device" and (path := host_path(flag))]
    for pattern in preset.nodes:
        if not any(path.match(pattern) or path.is_relative_to(pattern) for path in chosen):
            yield from (DockerFlag("--device", node) for node in _find(pattern, root) or [pattern])
    # The image may not know the host's video and render groups, so they go by number.
    groups = {group for pattern in preset.nodes for group in _groups(pattern, root)}
    yield from (
        DockerFlag("--group-add", str(group)) for group in sorted(groups - {0}) if with_groups
    )
    for file in preset.driver_files:
        if _find(file, root):
            yield DockerFlag("--volume", f"{file}:{file}:ro")
    has_gpus = any(
        flag.name == "--gpus" or (flag.name == "--device" and not host_path(flag)) for flag in own
    )
    # The daemon overwrites NVIDIA_VISIBLE_DEVICES with what --gpus says, so --gpus must repeat it.
    variables = {**environ, **create_options(own, environ).get("environment", {})}
    cards = variables.get(_NVIDIA_DEVICES_VARIABLE, "all")
    for flag in preset.flags:
        if flag.name == "--gpus" and not has_gpus:
            yield (
                flag
                if cards in ("all", "void", "none", "")
                else DockerFlag("--gpus", f"device={cards}")
            )
        elif flag.name == "--ipc" and any(each.name == "--shm-size" for each in own):
            continue
        elif flag.name != "--gpus":
            yield flag


def passed_variables(
    name: str, flags: Sequence[DockerFlag], environ: Mapping[str, str], root: Path
) -> Iterator[DockerFlag]:
    """Yield the `docker run` flags that pass the host's variables for the preset `name` in.

    A container numbers its own cards from 0. So if `flags` give it only some of the host's cards,
    a variable that chooses among the host's would hide them. NVIDIA's numbers are then translated.
    If they name none of the given cards, they stay only if they fit the container's numbering.
    Other vendors' numbers are left out.
    """
    preset = PRESETS[name]
    yield from (DockerFlag("--env", each) for each in preset.variables if each in environ)
    cards = _chosen_gpus(flags) if name == "cuda" else []
    for variable in (each for each in preset.numbering if each in environ):
        wanted = [card.strip() for card in environ[variable].split(",")]
        is_numbered = any(map(str.isdecimal, wanted))
        if not is_numbered or not (cards or _has_only_some_nodes(preset, flags, root)):
            yield DockerFlag("--env", variable)
        elif kept := [str(cards.index(card)) for card in wanted if card in cards]:
            yield DockerFlag("--env", f"{variable}={','.join(kept)}")
        elif {*wanted} <= {*map(str, range(len(cards)))}:
            yield DockerFlag("--env", variable)


def _chosen_gpus(flags: Sequence[DockerFlag]) -> list[str]:
    """Return the NVIDIA cards that the flags name, in the container's order. Empty means all."""
    names = (flag.value or "" for flag in for_podman(flags) if flag.name == "--device")
    cards = {name.removeprefix(_CDI_GPU) for name in names if name.startswith(_CDI_GPU)}
    return [] if "all" in cards else sorted(cards, key=lambda card: (len(card), card))


def _has_only_some_nodes(preset: Preset, flags: Sequence[DockerFlag], root: Path) -> bool:
    given = [path for flag in flags if flag.name == "--device" and (path := host_path(flag))]
    nodes = (node for pattern in preset.nodes for node in _find(pattern, root))
    return not all(Path(node) in given for node in nodes)


def for_podman(flags: Sequence[DockerFlag]) -> Iterator[DockerFlag]:
    """Yield the flags with each `--gpus` replaced by `--device` flags for the same cards.

    Podman's Docker API ignores `--gpus`, but accepts names in the Container Device Interface (CDI).
    """
    for flag in flags:
        if flag.name != "--gpus":
            yield flag
            continue
        request = gpu_request(flag.value or "")
        cards = ["all"] if request.count < 0 else request.device_ids or range(request.count)
        yield from (DockerFlag("--device", f"{_CDI_GPU}{card}") for card in cards)


def _find(pattern: str, root: Path) -> list[str]:
    """Return the paths below `root` that match a glob pattern, written as if `root` were `/`."""
    return sorted(
        str(PurePosixPath("/", path.relative_to(root))) for path in root.glob(pattern[1:])
    )


def _groups(pattern: str, root: Path) -> Iterator[int]:
    """Yield the owning group's id for each device node that matches a glob pattern below `root`.

    For a matching folder, the nodes directly in it count.
    """
    for path in root.glob(pattern[1:]):
        for node in path.iterdir() if path.is_dir() else [path]:
            if node.exists() and not node.is_dir():
                yield node.stat().st_gid
