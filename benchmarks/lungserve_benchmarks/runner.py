"""Runs the selected scenarios, and writes their results."""

import importlib
import sys
import tempfile
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

from lungserve_benchmarks.context import BenchmarkConfig, Context
from lungserve_benchmarks.results import Comparison, Results
from lungserve_loadtest.errors import ConfigError
from lungserve_loadtest.launcher import Launcher
from lungserve_loadtest.workload.targets import Target

_DEFAULT_SCENARIOS = ("paper", "peers", "tensors", "single", "decode")
_SCENARIOS = (*_DEFAULT_SCENARIOS, "others")
# The other scenarios compare with a baseline on this machine, so they need a private Triton.
_REMOTE_SCENARIOS = ("paper", "decode")


def run_benchmark(config: BenchmarkConfig, launcher: Launcher) -> Generator[Comparison]:
    """Yield each comparison. The output files are updated at once, so a later error loses none.

    Raises:
        ConfigError: A scenario is unknown, or cannot run with these options.
        MeasurementError: A baseline failed, or a response was wrong.
        LungserveError: A prediction failed.
    """
    scenarios = _select_scenarios(config)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url, triton = config.url, None
        if not url:
            triton = stack.enter_context(launcher.start_triton(config.model_repository))
            url = triton.url
        target = Target("client", url, is_private=bool(triton))
        target.validate()
        client = stack.enter_context(target.create_client())
        context = Context(config, launcher, client, directory, triton)
        results = Results.describe_machine(triton.device if triton else url)
        for name in scenarios:
            # Imported on demand, so that only `paper` needs TensorFlow.
            module = importlib.import_module(f"{__package__}.scenarios.{name}")
            for comparison in module.run_scenario(context):
                yield comparison
                results.comparisons.append(comparison)
                if config.json_path:
                    config.json_path.write_text(results.model_dump_json(indent=1) + "\n", "utf-8")
                if config.plot_directory:
                    comparison.write_plot(config.plot_directory)


def _select_scenarios(config: BenchmarkConfig) -> list[str]:
    defaults = _REMOTE_SCENARIOS if config.url else _DEFAULT_SCENARIOS
    names = list(dict.fromkeys(config.scenarios or defaults))
    if unknown := set(names) - set(_SCENARIOS):
        raise ConfigError(
            f"--rows: expected some of {', '.join(_SCENARIOS)}, not {min(unknown)!r}."
        )
    if config.url and (local := set(names) - set(_REMOTE_SCENARIOS)):
        raise ConfigError(f"--rows {min(local)} requires a private Triton, not --url.")
    if "peers" in names and not config.peers_directory:
        message = "--rows peers requires --peers DIR, a directory to install them into."
        if config.scenarios:
            raise ConfigError(message)
        print(f"Skipped: {message}", file=sys.stderr)
        names.remove("peers")
    return names
