"""The group of all commands, which turns their exceptions into messages and exit codes."""

import traceback
from typing import Any

import click

from mm_conformance.cli.calibrate import calibrate
from mm_conformance.cli.compare import compare
from mm_conformance.cli.container import container
from mm_conformance.cli.getting_started import completion, doctor, fetch, init, validate
from mm_conformance.cli.github import action_step, publish
from mm_conformance.cli.run import judge, merge, record, run, score, stress
from mm_conformance.errors import ConformanceError
from mm_conformance.reports.escape import log_safe
from mm_conformance.storage.redaction import find_secrets, redact
from mm_conformance.version import VERSION


class _Commands(click.Group):
    """The group of all commands, which turns an exception into a message and an exit code.

    Secrets are masked in the message. Click's own errors and exits pass through unchanged.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands for --help in the order in which a user needs them, not by name."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except ConformanceError as error:
            message, code = str(error), error.exit_code
        except OSError as error:
            message, code = str(error), ConformanceError.exit_code
        except (KeyboardInterrupt, click.Abort):
            message, code = "interrupted", ConformanceError.exit_code
        except Exception:
            # Python's own exit code would be 1, which says that the target does not conform.
            message = f"a bug in mm-conformance; please report it.\n{traceback.format_exc()}"
            code = ConformanceError.exit_code
        click.echo(f"Error: {log_safe(redact(message, find_secrets()))}", err=True)
        raise click.exceptions.Exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="mm-conformance")
def main() -> None:
    """Check that an inference engine still computes a vision, video or audio language model.

    A run sends cases, which are JSON files with prompts and media, to the target: your engine on
    your device. It compares the target's logprobs with those of the reference: the same model in
    float32 on the CPU. The target conforms if it is about as close to the reference as rounding
    allows. If it does not conform, a diagnosis says where to look.

    \b
    Examples:
      mm-conformance init --engine vllm --device cuda
      mm-conformance run

    \b
    Exit codes:
      0  at least one case was judged, and all cases conform
      1  a case, or the run as a whole, does not conform
      2  a flag, a file or a setting is wrong
      3  nothing failed, but something could not be judged
    """


for _command in (
    *(init, doctor, validate, fetch, calibrate, run, stress, record, score, judge, merge),
    *(compare, container, publish, completion, action_step),
):
    # In the list of commands, click would cut a long first sentence short instead of wrapping it.
    _command.short_help = (_command.help or "").partition("\n")[0].partition(". ")[0].rstrip(".")
    main.add_command(_command)
