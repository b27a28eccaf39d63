"""Options and fixtures of the benchmarks. `python -m bench.report` turns their JSON into tables and plots."""

import functools
import gc

import pytest
import torch

from bench import measure, profiles


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the cases marked quick, with fewer rounds")
    parser.addoption(
        "--warm", action="store_true", help="time nothing; call each contender once, to compile it"
    )
    parser.addoption("--profile", action="store_true", help="in place of each race, where the time goes")
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.addoption("--data", help="a folder of tabular sets as NAME.csv.gz, with the target last")
    parser.addoption("--incumbent", help="a folder that holds tnlearn 0.2.0 from PyPI")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of the two-minute run")
    config.addinivalue_line("markers", "cpu: runs only with --device cpu")


def pytest_collection_modifyitems(config, items):
    other = "gpu" if config.option.device == "cpu" else "cpu"
    items[:] = [
        item
        for item in items
        if not item.get_closest_marker(other)
        and (item.get_closest_marker("quick") or not config.option.quick)
    ]


def pytest_benchmark_update_json(config, benchmarks, output_json):
    output_json["hardware"] = measure.hardware(config.option.device)


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    yield request.config.option.device
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def quick(request):
    return request.config.option.quick


@pytest.fixture
def data(request):
    return request.config.option.data or pytest.skip("needs --data")


@pytest.fixture
def incumbent(request):
    """Runs a script beside the incumbent; None without --incumbent, when its column is left out."""
    folder = request.config.option.incumbent
    return folder and functools.partial(measure.in_child, path=folder)


@pytest.fixture
def race(benchmark, device, quick, request):
    """Time contenders in turn: race(table, case, {"tnlearn": ours, baseline: theirs, ...}, ...).

    A contender is a function of no arguments. See `measure.Race` for the options.
    """

    def run(table, case, contenders, rounds=9, **options):
        if request.config.option.warm:
            for function in contenders.values():
                function()
            return
        if request.config.option.profile:
            rows = benchmark.pedantic(
                lambda: {f"{case}: {name}": profiles.shares(f, device) for name, f in contenders.items()}
            )
            benchmark.extra_info.update(table=f"Profile of {table}", rows=rows)
            return
        timing = measure.Race(contenders, device, **options)
        benchmark.pedantic(timing.round, rounds=min(rounds, 3 if quick else rounds if device == "cpu" else 5))
        benchmark.extra_info.update(table=table, case=case, **timing.results())

    return run


@pytest.fixture
def record(benchmark, request):
    """Report figures that are not a race: record(table, function that returns {case: {column: value}})."""

    if request.config.option.warm or request.config.option.profile:
        pytest.skip("not a race")

    def run(table, function):
        benchmark.extra_info.update(table=table, rows=benchmark.pedantic(function, rounds=1))

    return run
