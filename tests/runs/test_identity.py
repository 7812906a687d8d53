from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import rsfast
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.recipe import FAST, Recipe
from rsfast.recipes.setup import Setup
from rsfast.recipes.single import training_folder
from rsfast.runs.record import Record
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.files import read_json, write_json
from tests.small import NET, QUICK

STORED = Path(__file__).parents[1] / "stored" / "runs.json"


@pytest.fixture
def setup(data):
    return Setup(data, choose_runtime("cpu"), pretrained=False)


def folder_for(setup, recipe=FAST, **changed):
    recipe = Overrides(set=changed).apply("fast") if changed else recipe
    return training_folder(setup, recipe, NET).folder


@pytest.mark.parametrize(
    "changed",
    [
        {"learning_rate": 1e-3},
        {"epochs": 7},
        {"batch_size": 8},
        {"hue": 0.1},
        {"blur": 0.5},
        {"early": 0.5},
        {"closing_epochs": 1},
        {"head": "random"},
        {"least_side": 64},
        {"least_views": 0},
    ],
    ids=str,
)
def test_what_changes_the_result_names_another_run(setup, changed):
    assert folder_for(setup, **changed) != folder_for(setup)


@pytest.mark.parametrize(
    "changed",
    [
        {"blur_sigma": "1,3"},
        {"early_zoom": 0.7},
        {"closing_rate": 1},
        {"temperature": 9},
        {"most_views": 10**7},
    ],
    ids=str,
)
def test_what_changes_nothing_names_the_same_run(setup, changed):
    assert folder_for(setup, **changed) == folder_for(setup)


def test_a_setting_counts_once_it_is_switched_on(setup):
    assert folder_for(setup, blur=0.5, blur_sigma="1,3") != folder_for(setup, blur=0.5)


def test_a_new_field_at_its_neutral_value_orphans_no_run(setup):
    @dataclass(frozen=True)
    class Later(Recipe):
        sharpness: bool = False

    later = Later(**vars(FAST))
    assert folder_for(setup, later) == folder_for(setup)
    renamed = folder_for(setup).with_name(folder_for(setup).name[:-10] + "0" * 10)
    write_json(renamed / "settings.json", training_folder(setup, FAST, NET).identity.as_json())
    assert folder_for(setup, later) == renamed != folder_for(setup, replace(later, sharpness=True))


def test_the_settings_of_a_released_run_are_recognised(data):
    stored = read_json(STORED)["train"]["settings"]
    run = rsfast.train(model=NET, **QUICK)
    stored |= {key: run.settings()[key] for key in ("content", "split")}  # those of the generated scenes
    write_json(run.path / "settings.json", stored)
    assert rsfast.train(model=NET, **QUICK).metrics == run.metrics


@pytest.mark.parametrize("command", ["train", "teach", "distill", "two-speed", "update"])
def test_the_record_of_a_released_run_opens_whole(command):
    metrics = read_json(STORED)[command]["metrics"]
    assert Record.from_json(metrics).as_json() == metrics
