import pytest

from rsfast import Chain, RsfastError
from rsfast.recipes.overrides import Overrides


def test_slt_has_the_papers_settings():
    recipe = Overrides().apply("slt")
    (stage,) = recipe.stages(6300)
    assert (stage.epochs, stage.batch_size, stage.learning_rate, stage.weight_decay) == (1200, 64, 2e-4, 1e-6)
    assert stage.chain == Chain(gate="gaussian", per_image=False)
    assert recipe.for_teachers().stage.epochs == 300


def test_epochs_reach_every_stage_that_there_is():
    assert [stage.epochs for stage in Overrides(epochs=7).apply("fst").stages(100)] == [7, 7]
    assert [stage.epochs for stage in Overrides(epochs=7).apply("slt").for_teachers().stages(100)] == [7]


def test_text_becomes_values_at_any_depth():
    given = {
        "learning-rate": "1e-4",
        "chain.blur_sigma": "0.5,1",
        "loss": "kl",
        "per_image": "False",
        "temperature": "4",
    }
    recipe = Overrides(set=given).apply("fast")
    assert (recipe.stage.learning_rate, recipe.stage.chain.blur_sigma, recipe.stage.chain.per_image) == (
        1e-4,
        (0.5, 1),
        False,
    )
    assert (recipe.distillation.loss, repr(recipe.distillation.temperature)) == ("kl", "4.0")


def test_the_two_speed_batch_shrinks_on_small_data_unless_it_was_given():
    sizes = [Overrides().apply("hscnn").stages(images)[0].batch_size for images in (317_129, 2500, 10)]
    assert sizes == [256, 64, 16]
    assert Overrides().apply("vit").stages(2500)[0].learning_rate == 5e-5
    assert Overrides(batch_size=256).apply("hscnn").stages(2500)[0].batch_size == 256


def test_fast_bounds_the_batch_of_large_images_on_a_cpu_unless_it_was_given():
    sizes = [Overrides().apply("fast").stages(6300, side**2)[0].batch_size for side in (0, 64, 256, 600)]
    assert sizes == [64, 64, 16, 2]
    assert Overrides(batch_size=64).apply("fast").stages(6300, 256**2)[0].batch_size == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (Overrides(set={"lr": 1}), "Unknown setting 'lr'.*learning_rate"),
        (Overrides(epochs=0), "epochs must be a whole number of at least 1"),
        (Overrides(batch_size=1), "batch_size must be a whole number of at least 2"),
        (Overrides(set={"epochs": "2.5"}), "whole number"),
        (Overrides(set={"learning_rate": "nan"}), "learning_rate must be a number"),
        (Overrides(set={"warm_up": "true"}), "warm_up must be a number from 0 to 1"),
        (Overrides(set={"loss": "mse"}), "dist or kl"),
        (Overrides(set={"blur": 2}), "chain.blur"),
        (Overrides(set={"ramp": 0}), "gradient explodes"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(RsfastError, match=message):
        changes.apply("fast")


def test_the_epochs_suit_the_data_unless_they_were_given():
    recipe = Overrides(set={"epochs": 10, "least_views": 6000, "most_views": 100_000}).apply("fast")
    assert [recipe.stages(images)[0].epochs for images in (10**6, 20_000, 5000, 300, 10)] == [
        3,
        5,
        10,
        20,
        30,
    ]
    for given in Overrides(epochs=10), Overrides(set={"epochs": 10}):
        assert {given.apply("fast").stages(images)[0].epochs for images in (10, 10**6)} == {10}


def test_only_pretrained_networks_enlarge_only_small_tiles():
    recipe = Overrides().apply("fast")
    assert [recipe.input_side(side, pretrained=True) for side in (32, 64, 100, 256)] == [64, 128, 128, 256]
    assert recipe.input_side(64, pretrained=False) == 64
