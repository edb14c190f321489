"""The `container` command."""

import os
from pathlib import Path

import click

# The names of the container presets are repeated here, so that --help need not import `docker`.
PRESET_NAMES = (
    "cpu",
    "cuda",
    "rocm",
    "xpu",
    "gaudi",
    "ascend",
    "spyre",
    "qaic",
    "tpu",
    "neuron",
    "none",
)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--image",
    help="Run this ready mm-conformance image. Without it or --base-image, an image is built.",
)
@click.option("--base-image", help="Run in this image, whose Python has the engine under test.")
@click.option(
    "--setup",
    multiple=True,
    metavar="COMMANDS",
    help=(
        "Run these shell commands first, to install the code under review. They run in the "
        "target's environment, in a copy of the current folder."
    ),
)
@click.option(
    "--preset",
    type=click.Choice(PRESET_NAMES),
    help=(
        "The kind of device to pass into the container. Default: the kind that the command's "
        "--device names."
    ),
)
@click.option("--docker-args", multiple=True, metavar="FLAGS", help="More `docker run` flags.")
@click.option(
    "--build-arg", multiple=True, metavar="KEY=VALUE", help="Pass an argument to the Dockerfile."
)
@click.option(
    "--pull",
    type=click.Choice(["auto", "missing", "always", "never"]),
    default="auto",
    show_default=True,
    help=(
        "When to pull --image or --base-image. With `auto`, a missing image is pulled, and so is "
        "one that this command has pulled before."
    ),
)
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help=(
        "The checkout of mm-conformance to build from. Default: the one that it was installed from."
    ),
)
@click.option("--name", hidden=True)
@click.option(
    "--dry-run", is_flag=True, help="Print the equivalent docker commands, and run nothing."
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def container(
    ctx: click.Context,
    image: str | None,
    base_image: str | None,
    setup: tuple[str, ...],
    preset: str | None,
    docker_args: tuple[str, ...],
    build_arg: tuple[str, ...],
    pull: str,
    source: Path | None,
    name: str | None,
    dry_run: bool,
    command: tuple[str, ...],
) -> None:
    """Run another command in a container, with this host's devices and caches.

    COMMAND is a command of mm-conformance with its flags. By default it is `run`.

    \b
    Example:
      mm-conformance container --base-image vllm/vllm-openai --setup 'pip install -e .' \\
        run cases --engine vllm --device cuda
    """
    from mm_conformance.container import launch
    from mm_conformance.container.flags import parse_flags

    if image and (base_image or build_arg or source):
        raise click.UsageError(
            "--image names an image that is ready to run, so leave out --base-image, --build-arg "
            "and --source"
        )
    if not all("=" in pair for pair in build_arg):
        raise click.UsageError("--build-arg takes KEY=VALUE")
    build_arguments = dict(pair.partition("=")[::2] for pair in build_arg)
    if base_image:
        build_arguments["BASE_IMAGE"] = base_image
    request = launch.ContainerRequest(
        arguments=command or ("run",),
        flags=parse_flags(" ".join(docker_args), os.environ),
        image=image,
        source=source,
        build_arguments=build_arguments,
        pull=pull,
        preset=preset,
        name=name,
        setup="\n".join(setup).strip(),
    )
    if dry_run:
        click.echo(launch.dry_run(request))
    else:
        ctx.exit(launch.run(request, click.echo))
