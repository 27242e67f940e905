"""Model repositories for tests."""

from support.commands import ROOT

# Written by lungserve 0.3.0: two versions of an `xray` model of 32 pixels, with random weights.
RELEASE_0_3_REPOSITORY = ROOT / "tests" / "fixtures" / "repository_0_3"
