"""The whole job in a minute or two, with nothing to download."""

from rsfast.data.conversion import convert_listing
from rsfast.data.generated import write_scenes
from rsfast.data.sources.folders import list_folders
from rsfast.inference.predictor import Predictor
from rsfast.models.model_file import read_model
from rsfast.recipes import distill as slt
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.setup import Setup
from rsfast.runs.folder import Run
from rsfast.runtime.console import note
from rsfast.runtime.device import choose_runtime
from rsfast.runtime.files import home

TEACHERS, STUDENT = ("r18", "resnet10t"), "mobilenetv3_small_050"


def demo(device: str | None = None) -> Run:
    """Convert, teach, distill and predict on generated scenes, all inside `$RSFAST_HOME/demo`."""
    folder = home() / "demo"
    runtime = choose_runtime(device)
    note(
        "These scenes are generated and the networks start from random weights: "
        "the scores say nothing about real imagery."
    )
    scenes = write_scenes(folder / "scenes", per_class=150, size=32)
    data = convert_listing(list_folders(scenes), folder / "generated", source=str(scenes))
    setup = Setup(data, runtime, pretrained=False, home=folder)
    run = slt.distill(
        setup,
        Overrides(epochs=12, batch_size=32, set={"learning_rate": 3e-3}).apply("fast"),
        STUDENT,
        TEACHERS,
    )
    samples = [scenes / data.paths[index] for index in setup.split.test[:: len(setup.split.test) // 4]]
    for each in Predictor(read_model(run.model), runtime).predict(samples):
        note(f"{each['path']}: {each['label']} ({each['confidence']:.0%})")
    return run
