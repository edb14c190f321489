"""A folder of cases with one asset of each kind, read as `run` reads it."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from mm_conformance.cases.suite import load_suite
from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config
from tests.media.samples import animation, grey_frames, picture, saved, sound, tones


@dataclass(frozen=True)
class CaseFolder:
    path: Path

    @classmethod
    def create(cls, path):
        folder = cls(path)
        folder.write(saved(picture(), "PNG"), "a.png")
        folder.write(saved(picture().rotate(180), "PNG"), "b.png")
        folder.write(animation(grey_frames(10), "GIF"), "clip.gif")
        folder.write(sound(tones(8000, [440], 0.1), 8000), "tone.wav")
        return folder

    def write(self, content, name="case.json"):
        """`content` is bytes, text, or data to be written as JSON."""
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def load(self, **settings):
        settings = {
            "cases": (str(self.path),),
            "cache_dir": str(self.path.parent / "cache"),
        } | settings
        return load_suite(Config(**settings))

    def read(self, content, **settings):
        (case,) = self.load(cases=(str(self.write(content)),), **settings)
        return case

    def refusal(self, content, **settings):
        """The message, which has to name the file and end in a remedy."""
        with pytest.raises(InputError) as caught:
            self.read(content, **settings)
        message = str(caught.value)
        assert message.startswith(f"{self.path / 'case.json'}: ")
        assert message.endswith((".", "?"))
        return message.replace(str(self.path), "")
