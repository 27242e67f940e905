import os
import shutil

import cv2
import imagecodecs
import numpy as np
import pytest
from hypothesis import settings
from pydicom import dcmread
from pydicom.data import get_testdata_file
from pydicom.encaps import generate_frames

from lungserve import Client
from lungserve_deploy.local.server import LocalTriton
from support.commands import ROOT, run_lungserve, skip_or_fail
from support.images import make_striped_image

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

for name in [name for name in os.environ if name.startswith("LUNGSERVE_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def shared():
    directory = ROOT.parent / "shared"
    return (
        directory if (directory / "samples").is_dir() else skip_or_fail("the images in ../shared")
    )


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or skip_or_fail("chromium on PATH")


@pytest.fixture(scope="session")
def radiograph_path():
    return get_testdata_file("RG1_J2KI.dcm", download=False)


@pytest.fixture(scope="session")
def xray_image(radiograph_path):
    """A real chest radiograph as plain 8-bit grey, 600 x 560."""
    (codestream,) = generate_frames(dcmread(radiograph_path).PixelData, number_of_frames=1)
    stored = imagecodecs.jpeg2k_decode(codestream)
    small = cv2.resize(stored, (560, 600), interpolation=cv2.INTER_AREA)
    grey = 255 - cv2.normalize(small, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    grey.flags.writeable = False
    return grey


@pytest.fixture(scope="session")
def triton():
    """Real Triton with the shipped models."""
    with LocalTriton() as server:
        yield server


@pytest.fixture(scope="session")
def client(triton):
    with Client(triton.url) as connected:
        yield connected


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Class directories that a tiny network can learn: each class has its own stripes."""
    root = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    for label in ("normal", "pneumonia", "covid"):
        for patient in range(20):
            directory = root / label / f"{label}-{patient}"
            directory.mkdir(parents=True)
            for number in range(3):
                cv2.imwrite(str(directory / f"{number}.png"), make_striped_image(label, rng))
    return root


@pytest.fixture(scope="session")
def tiny_arguments(tiny_data):
    return [
        "train",
        "xray",
        "--data",
        tiny_data,
        "--backbone",
        "tiny",
        "--size",
        64,
        "--epochs",
        12,
    ]


@pytest.fixture(scope="session")
def tiny_run(tiny_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    run_lungserve(*tiny_arguments, "--out", directory, expect=0)
    return directory


@pytest.fixture(scope="session")
def tiny_repository(tiny_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    run_lungserve("export", tiny_run, "--model-repository", directory, expect=0)
    return directory
