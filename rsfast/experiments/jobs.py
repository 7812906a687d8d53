"""One cell of a table for one seed, and the trainings that it rests on."""

from dataclasses import dataclass, replace
from typing import Any

from rsfast.experiments.pipeline import Row
from rsfast.models.model_file import names_a_file
from rsfast.recipes import single, slt, two_speed
from rsfast.recipes.changes import Changes
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import Order, Run, digest
from rsfast.recipes.study import Study
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Ensemble:
    study: Study
    recipe: Recipe
    members: tuple[str, ...]

    @property
    def order(self) -> Order:
        return slt.teaching_order(self.study, self.recipe, self.members)

    def is_finished(self) -> bool:
        return bool(self.order.finished())

    def run(self) -> Run:
        return slt.teach(self.study, self.recipe, self.members)


@dataclass(frozen=True)
class Training:
    study: Study
    recipe: Recipe
    model: str
    teacher: Ensemble | None = None

    @property
    def teachers(self) -> tuple[str, ...]:
        return self.teacher.members if self.teacher else ()

    def key(self) -> str:
        """The same for trainings that are one run."""
        alone = single.training_order(self.study, self.recipe, self.model).settings
        return digest([alone, self.teacher and [self.teacher.order.settings, vars(self.recipe.distillation)]])

    def is_finished(self) -> bool:
        teacher = self.teacher.order.finished() if self.teacher else None
        if self.teacher and not teacher:
            return False
        return bool(single.training_order(self.study, self.recipe, self.model, teacher=teacher).finished())

    def run(self) -> Run:
        teacher = self.teacher.run() if self.teacher else None
        return single.train(self.study, self.recipe, self.model, teacher=teacher)


@dataclass(frozen=True)
class Job:
    row: Row
    study: Study
    changes: Changes  # the column's and the user's; the row's own reach only the model that it scores

    def trainings(self) -> list[Training]:
        row, study = self.row, self.study
        if row.command == "two-speed":
            fast, slow = two_speed.recipes(self._own_changes())
            shares = two_speed.shares(study)
            return [Training(share, fast, two_speed.FAST) for share in shares] + [
                Training(shares[number - 1], slow, row.model or two_speed.SLOW)
                for number in two_speed.SLOW_INCREMENTS
            ]
        if row.command in ("train", "member"):
            return [Training(study, self._recipe(), row.model)]
        ensemble = self._ensemble()
        members = [
            Training(study, ensemble.recipe.for_teachers(), name)
            for name in ensemble.members
            if not names_a_file(name)
        ]
        if row.command == "teach":
            return members
        return [*members, Training(study, self._recipe(), row.model, ensemble)]

    def figure(self) -> float:
        """Run what is lacking, and return the row's score."""
        run = self._run()
        found: Any = run.metrics
        try:
            for key in self.row.score.split("."):
                found = found[int(key) if isinstance(found, list) else key]
            return float(found)
        except (LookupError, TypeError, ValueError):
            raise RsfastError(f"The metrics of {run.path} hold no number at '{self.row.score}'.") from None

    def _run(self) -> Run:
        row, study = self.row, self.study
        if row.command == "two-speed":
            return two_speed.two_speed(study, self._own_changes(), row.model or two_speed.SLOW)
        return self._ensemble().run() if row.command == "teach" else self.trainings()[-1].run()

    def _own_changes(self) -> Changes:
        return replace(self.changes, set=self.changes.set | self.row.set)

    def _recipe(self) -> Recipe:
        recipe = self._own_changes().apply(self.row.recipe)
        return recipe.for_teachers() if self.row.command == "member" else recipe

    def _ensemble(self) -> Ensemble:
        changes = self._own_changes() if self.row.command == "teach" else self.changes
        members = slt.member_names(self.row.teachers.split(","))
        return Ensemble(self.study, changes.apply(self.row.recipe), tuple(members))
