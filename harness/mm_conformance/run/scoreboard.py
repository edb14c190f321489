"""Judges each case as soon as it is scored, for the terminal and for the diagnosis."""

from collections import defaultdict
from dataclasses import dataclass, field

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import load_media
from mm_conformance.judge.case import judge_case
from mm_conformance.judge.subject import subject_of
from mm_conformance.media.previews import preview
from mm_conformance.recording.entries import Preview, preview_key
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.results.case import CaseResult
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target


@dataclass
class Scoreboard:
    """The verdicts of the cases that have been scored so far in a run."""

    recording: Recording
    config: Config
    progress: Progress
    results: defaultdict[str, list[CaseResult]] = field(default_factory=lambda: defaultdict(list))
    """The verdicts so far, by the label of their target."""
    count: int = 0
    """The number of verdicts so far, over all targets."""

    def enter(self, case: Case, target: Target) -> None:
        """Judge a scored case on a target, keep the verdict, and show it in the terminal.

        Unless the case is skipped or `embed_media` is off, previews of its media are also added to
        the recording.
        """
        subject = subject_of(self.recording, self.config.policy, target)
        self.show(case, judge_case(case, self.recording.entries_of(case.id), subject))

    def show(self, case: Case, result: CaseResult) -> None:
        """Keep and show a verdict that has been made already, and add previews as `enter` does."""
        self.results[result.target].append(result)
        if result.status != "skip" and self.config.embed_media:
            self._add_previews(case)
        self.count += 1
        self.progress.result(result)

    def _add_previews(self, case: Case) -> None:
        """Add small previews of the case's media to the recording, for the reports to show."""
        for request in case.requests:
            for asset in request.assets:
                key = preview_key(asset, request.resize_factor)
                if not self.recording.has_preview(key):
                    media = load_media(asset, request.resize_factor)
                    self.recording.append(Preview(key, *preview(media)))
