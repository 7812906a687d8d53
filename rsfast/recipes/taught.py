"""The teachers that `teach` has made, which later students are offered."""

from functools import partial
from pathlib import Path

from rsfast.models.names import FROZEN
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.setup import Setup
from rsfast.runs.folder import Run
from rsfast.runtime.console import note
from rsfast.runtime.files import digest, read_json, write_json


def remember_teachers(setup: Setup, recipe: str, run: Run) -> None:
    """Offer `run` to later students, whatever their seed or other settings."""
    path = _taught_list(setup, recipe)
    earlier = read_json(path) if path.exists() else []
    setup.runtime.ranks.on_rank_zero(write_json, path, list(dict.fromkeys([str(run.path), *earlier])))


def _taught_list(setup: Setup, recipe: str) -> Path:
    return setup.home / "teachers" / f"{digest([setup.data_identity(), recipe])[:16]}.json"


def last_taught(setup: Setup, recipe: Recipe, members: list[str] | None) -> Run | None:
    """The latest that has had enough training, or else the latest. `members` are identities."""
    path = _taught_list(setup, recipe.name)
    wanted = setup.data_identity()
    if members is not None:
        wanted["teachers"] = members
    if setup.pretrained:
        wanted["pretrained"] = True
    runs = []
    for folder in map(Path, read_json(path) if path.exists() else []):
        run = Run.find(setup.home / "runs" / folder.name) or Run.find(folder)  # the home may have moved
        if not run:
            note(f"The teachers that `teach` made in {folder} are gone.")
        elif wanted.items() <= run.settings().items():
            runs.append(run)
    return max(runs, key=partial(is_trained_enough, setup, recipe), default=None)


def is_trained_enough(setup: Setup, recipe: Recipe, teacher: Run) -> bool:
    """Whether its members had at least the epochs that `recipe` would give them now."""
    settings = teacher.settings()
    if all(name.startswith(("file:", FROZEN)) for name in settings["teachers"]):
        return True
    return settings["epochs"][0] >= setup.labelled_only().stages(recipe.for_teachers())[0].epochs
