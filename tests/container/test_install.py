"""scripts/install-into on machines that lack one installer or another."""

import zipfile

import pytest

from testbed.components import ROOT
from testbed.podman import output_of

pytestmark = pytest.mark.real

NO_UV = "rm /usr/local/bin/uv"
# Leaves the machine with pip alone, which finds a copy of itself in place of an index.
NO_ENSUREPIP = """
export PIP_NO_INDEX=1 PIP_FIND_LINKS=/usr/share/python-wheels
python3 -m zipfile -e $PIP_FIND_LINKS/pip-*.whl /usr/lib/python3/dist-packages
rm -r /usr/lib/python3*/ensurepip
"""


@pytest.mark.parametrize("machine", [NO_UV, NO_UV + NO_ENSUREPIP], ids=["ensurepip", "pip"])
def test_it_installs_without_uv_and_despite_the_bases_pins(base_image, tmp_path, machine):
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    (tmp_path / "pins").write_text("tiny==2")
    script = f"""{machine}
        PIP_CONSTRAINT=/given/pins sh /scripts/install-into /env --quiet /given/*.whl
        ! python3 -c 'import tiny' && /env/bin/python -c 'import tiny; print(tiny.__file__)'"""
    mounts = [f"--volume={ROOT}/scripts:/scripts:ro", f"--volume={tmp_path}:/given:ro"]
    found = output_of("podman", "run", "--rm", *mounts, base_image, "sh", "-ec", script)
    assert found.startswith("/env/lib/")
