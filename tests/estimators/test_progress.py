"""What a fit prints and draws."""

import io
import sys
from unittest.mock import Mock

import matplotlib.pyplot as plt
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from tests.estimators.tables import regression
from tnlearn import MLPRegressor
from tnlearn.estimators.training import progress

LIVE = {"max_iter": 5, "visual": True, "visual_interval": 2}


@pytest.fixture(autouse=True)
def _no_display_and_no_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    plt.close("all")
    yield
    plt.close("all")


def test_interval(capsys):
    MLPRegressor(max_iter=2).fit(*regression())
    assert capsys.readouterr() == ("", "")
    model = MLPRegressor(max_iter=5, interval=2).fit(*regression())
    train, valid = model.loss_curve_, model.validation_loss_curve_
    assert capsys.readouterr().out.splitlines() == [
        f"epoch {n}/5: loss {train[n - 1]:.4g}, validation loss {valid[n - 1]:.4g}" for n in (2, 4)
    ]


def test_only_a_long_fit_on_a_terminal_shows_a_bar(monkeypatch):
    for is_terminal, delay, shown in [(True, 0, True), (True, 600, False), (False, 0, False)]:
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "BAR_DELAY", delay)
        MLPRegressor(max_iter=3).fit(*regression())
        assert ("/3" in stream.getvalue()) == shown


def test_a_window_is_redrawn_until_it_is_closed(tmp_path, monkeypatch):
    drawn = []

    def draw(canvas):
        drawn.append([*canvas.figure.axes[0].lines[0].get_ydata()])
        if len(drawn) == 4:
            plt.close(canvas.figure)

    monkeypatch.setattr(FigureCanvasAgg, "required_interactive_framework", "tk")
    monkeypatch.setattr(FigureCanvasAgg, "draw", draw)
    monkeypatch.setattr(Figure, "show", show := Mock())
    model = MLPRegressor(**LIVE).fit(*regression()).fit(*regression())
    assert drawn == [model.loss_curve_[:n] for n in (2, 4, 5, 2)]
    assert show.call_count == 2 and not list(tmp_path.iterdir())


def test_a_notebook_gets_one_image_that_is_updated(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", ipython := Mock(version_info=(9, 0)))
    MLPRegressor(**LIVE).fit(*regression())
    calls = ipython.display.DisplayHandle().display.call_args_list
    assert [call.kwargs["update"] for call in calls] == [False, True, True]
    assert len({call.args[0]["image/png"] for call in calls}) == 3 and not plt.get_fignums()


def test_with_nowhere_to_draw_it_says_so():
    with pytest.warns(UserWarning, match="no window.*save=True") as caught:
        MLPRegressor(**LIVE).fit(*regression())
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("save", "file", "mark"),
    [
        (True, "training_curves.png", b"PNG"),
        ("figures/run.svg", "figures/run.svg", b"<svg"),
        ("figures/", "figures/training_curves.png", b"PNG"),
        ("~/run.png", "home/run.png", b"PNG"),
    ],
)
def test_save_writes_the_figure(save, file, mark, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    MLPRegressor(max_iter=1, save=save).fit(*regression())
    assert mark in (tmp_path / file).read_bytes() and not plt.get_fignums()


def test_a_figure_that_cannot_be_written_stops_the_fit_before_it_trains(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        MLPRegressor(max_iter=1, interval=1, save="file/run.png").fit(*regression())
    assert not capsys.readouterr().out
