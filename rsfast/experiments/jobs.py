"""One cell of a table for one seed, and the trainings that it rests on."""

from dataclasses import dataclass, replace
from typing import Any

from rsfast.experiments.pipeline import Row
from rsfast.recipes import single, slt, two_speed
from rsfast.recipes.changes import Changes
from rsfast.recipes.recipe import Recipe
from rsfast.recipes.runs import Order, Run, digest
from rsfast.recipes.study import Study
from rsfast.runtime.errors import RsfastError


@dataclass(frozen=True)
class Training:
    study: Study
    recipe: Recipe
    model: str
    teacher: Order | None = None
    teachers: tuple[str, ...] = ()

    def key(self) -> str:
        """The same for trainings that are one run, so that rows which share it count it once."""
        alone = single.training_order(self.study, self.recipe, self.model).settings
        return digest([alone, self.teacher and [self.teacher.settings, vars(self.recipe.distillation)]])

    def is_finished(self) -> bool:
        teacher = self.teacher.finished() if self.teacher else None
        if self.teacher and not teacher:
            return False
        return bool(single.training_order(self.study, self.recipe, self.model, teacher=teacher).finished())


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
        names, shared = slt.member_names(row.teachers.split(",")), self._teachers_recipe()
        members = [Training(study, shared.for_teachers(), name) for name in names]
        if row.command == "teach":
            return members
        return [
            *members,
            Training(
                study, self._recipe(), row.model, slt.teaching_order(study, shared, names), tuple(names)
            ),
        ]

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
        if row.command in ("train", "member"):
            return single.train(study, self._recipe(), row.model)
        teacher = slt.teach(study, self._teachers_recipe(), row.teachers.split(","))
        return (
            teacher
            if row.command == "teach"
            else single.train(study, self._recipe(), row.model, teacher=teacher)
        )

    def _own_changes(self) -> Changes:
        return replace(self.changes, set=self.changes.set | self.row.set)

    def _recipe(self) -> Recipe:
        recipe = self._own_changes().apply(self.row.recipe)
        return recipe.for_teachers() if self.row.command == "member" else recipe

    def _teachers_recipe(self) -> Recipe:
        return (self._own_changes() if self.row.command == "teach" else self.changes).apply(self.row.recipe)
