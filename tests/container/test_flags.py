import pytest
from docker.types import HostConfig

from mm_conformance.container.flags import parse_flags
from mm_conformance.container.options import create_options
from mm_conformance.errors import InputError

ENVIRON = {"HOME": "/home/me", "HF_TOKEN": "hf_0123456789", "MODELS": "/my models"}


def options(text):
    return create_options(parse_flags(text, ENVIRON), ENVIRON)


def test_flags_pasted_from_a_vendors_page():
    pasted = r"""-it --rm --name vllm -p 8000:8000 \
        --runtime nvidia --net=host --ipc host --privileged \
        -v ~/.cache/huggingface:/root/.cache/huggingface -v${MODELS}:/models:ro \
        --env "HF_TOKEN=$HF_TOKEN" -e HOME -e UNSET \
        --device=/dev/kfd --group-add=video --cap-add=SYS_PTRACE \
        --security-opt seccomp=unconfined --ulimit memlock=-1 --shm-size 16G --cpus 1.5"""
    assert options(pasted) == {
        "runtime": "nvidia",
        "network_mode": "host",
        "ipc_mode": "host",
        "privileged": True,
        "volumes": [
            "/home/me/.cache/huggingface:/root/.cache/huggingface",
            "/my models:/models:ro",
        ],
        "environment": {"HF_TOKEN": "hf_0123456789", "HOME": "/home/me"},
        "devices": ["/dev/kfd"],
        "group_add": ["video"],
        "cap_add": ["SYS_PTRACE"],
        "security_opt": ["seccomp=unconfined"],
        "ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}],
        "shm_size": 16 * 2**30,
        "nano_cpus": 1_500_000_000,
    }


def test_the_docker_package_takes_the_rarer_flags():
    given = options(
        "--add-host a=127.0.0.1 --cap-drop ALL --cpuset-cpus 0-1 --cpuset-mems 0 --dns 127.0.0.1 "
        "--device-cgroup-rule 'c 13:* rwm' --device /dev/fuse:r -m 1g --pid host --pids-limit 9 "
        "--tmpfs /a:size=1g --userns host --read-only --mount type=bind,src=/b,dst=/c,ro"
    )
    config = HostConfig("1.44", **given)
    assert config["ExtraHosts"] == ["a:127.0.0.1"]
    assert config["Devices"] == [
        {"PathOnHost": "/dev/fuse", "PathInContainer": "/dev/fuse", "CgroupPermissions": "r"}
    ]
    assert config["Mounts"] == [{"Target": "/c", "Source": "/b", "Type": "bind", "ReadOnly": True}]
    assert (config["Memory"], config["Tmpfs"]) == (2**30, {"/a": "size=1g"})


@pytest.mark.parametrize(
    ("text", "count", "ids"),
    [
        ("--gpus all", -1, []),
        ("--gpus 2", 2, []),
        ("--gpus device=1", 0, ["1"]),
        ("--gpus '\"device=0,2\"'", 0, ["0", "2"]),
        ("--gpus device=0,2", 0, ["0", "2"]),
        ("--device nvidia.com/gpu=0", 0, ["nvidia.com/gpu=0"]),
    ],
)
def test_ways_to_choose_gpus(text, count, ids):
    (request,) = options(text)["device_requests"]
    assert (request.count, request.device_ids) == (count, ids)


def test_an_env_file(tmp_path):
    (tmp_path / "env").write_text("# a comment\nA=1 $B\n\nHOME\n")
    assert options(f"--env-file {tmp_path}/env") == {
        "environment": {"A": "1 $B", "HOME": "/home/me"}
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--gpu all", "unknown flag --gpu; did you mean --gpus"),
        ("-z", "unknown flag -z; known: --add-host"),
        ("docker run --rm", "'docker' is not a flag"),
        ("--entrypoint bash", "remove --entrypoint"),
        ("-itd", "remove --detach"),
        ("--device", "--device needs a value"),
        ("--device --privileged", "--device needs a value"),
        ("--privileged=false", "takes no value"),
        ("--shm-size lots", "cannot read --shm-size lots"),
        ("--gpus some", "cannot read --gpus some"),
        ("--device kfd", "cannot read --device kfd"),
        ("--mount type=bind,source=/a", "cannot read --mount"),
        ("-e 'A=1", "no closing quotation"),
        ("-v $DATA:/data", r"\$DATA is not set"),
        ("-u $(id -u)", "are not run"),
        ("--env-file absent.env", "cannot read --env-file absent.env"),
    ],
)
def test_bad_flags_are_named(text, message):
    with pytest.raises(InputError, match=message):
        options(text)
