"""One cell of a table for one seed, and the trainings that it rests on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rsfast.experiments.pipeline import Row
from rsfast.models.model_file import names_a_file
from rsfast.recipes import distill as slt
from rsfast.recipes import single, two_speed
from rsfast.recipes.frozen import is_frozen
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.setup import Setup
from rsfast.runs.folder import Run, RunFolder
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Ensemble:
    setup: Setup
    recipe: Recipe
    members: tuple[str, ...]

    @property
    def run_folder(self) -> RunFolder:
        return slt.teaching_folder(self.setup, self.recipe, self.members)

    def is_finished(self) -> bool:
        return bool(self.run_folder.finished())

    def run(self) -> Run:
        return slt.teach(self.setup, self.recipe, self.members)


@dataclass(frozen=True)
class Training:
    setup: Setup
    recipe: Recipe
    model: str
    teacher: Ensemble | None = None

    @property
    def teachers(self) -> tuple[str, ...]:
        return self.teacher.members if self.teacher else ()

    def key(self) -> str:
        """The same for trainings that are one run."""
        alone = single.training_folder(self.setup, self.recipe, self.model).identity
        taught = self.teacher and [self.teacher.run_folder.identity.digest(), self.recipe.distillation]
        return (alone | {"teacher": taught}).digest()

    def is_finished(self) -> bool:
        teacher = self.teacher.run_folder.finished() if self.teacher else None
        if self.teacher and not teacher:
            return False
        return bool(single.training_folder(self.setup, self.recipe, self.model, teacher=teacher).finished())

    def run(self) -> Run:
        teacher = self.teacher.run() if self.teacher else None
        return single.train(self.setup, self.recipe, self.model, teacher=teacher)


@dataclass(frozen=True)
class Job:
    row: Row
    setup: Setup
    overrides: Overrides  # the column's and the user's; the row's own reach only the model that it scores

    def trainings(self) -> list[Training]:
        row, setup = self.row, self.setup
        if row.command == "two-speed":
            fast, slow = two_speed.recipes(self._own_overrides())
            shares = two_speed.shares(setup)
            return [Training(share, fast, two_speed.FAST) for share in shares] + [
                Training(shares[number - 1], slow, row.model or two_speed.SLOW)
                for number in two_speed.SLOW_INCREMENTS
            ]
        model = row.model or slt.usual_student(setup.with_unlabelled())
        if row.command in ("train", "member"):
            return [Training(setup, self._recipe(), model)]
        ensemble = self._ensemble()
        members = [
            Training(setup, ensemble.recipe.for_teachers(), name)
            for name in ensemble.members
            if not is_frozen(name) and not names_a_file(name)
        ]
        if row.command == "teach":
            return members
        return [*members, Training(self._own_setup, self._recipe(), model, ensemble)]

    @cached_property
    def _own_setup(self) -> Setup:
        uses_unlabelled = self.row.command in ("teach", "distill") and self.row.unlabelled
        return self.setup.with_unlabelled() if uses_unlabelled else self.setup

    def figure(self) -> float:
        """Run what is lacking, and return the row's score."""
        run = self.run()
        found: Any = run.metrics
        try:
            for key in self.row.score.split("."):
                found = found[int(key) if isinstance(found, list) else key]
            return float(found)
        except (LookupError, TypeError, ValueError):
            raise RsfastError(f"The metrics of {run.path} hold no number at '{self.row.score}'.") from None

    def run(self) -> Run:
        row, setup = self.row, self.setup
        if row.command == "two-speed":
            return two_speed.two_speed(setup, self._own_overrides(), row.model or two_speed.SLOW)
        return self._ensemble().run() if row.command == "teach" else self.trainings()[-1].run()

    def _own_overrides(self) -> Overrides:
        return replace(self.overrides, set=self.overrides.set | self.row.set)

    def _recipe(self) -> Recipe:
        recipe = self._own_overrides().apply(self.row.recipe, len(self._own_setup.learnt.unlabelled) > 0)
        return recipe.for_teachers() if self.row.command == "member" else recipe

    def _ensemble(self) -> Ensemble:
        overrides = self._own_overrides() if self.row.command == "teach" else self.overrides
        recipe, named = overrides.apply(self.row.recipe), self.row.teachers
        members = slt.member_names(
            named.split(",") if named else slt.usual_teachers(self.setup.with_unlabelled(), recipe)
        )
        return Ensemble(slt.for_teaching(self._own_setup, members), recipe, tuple(members))
