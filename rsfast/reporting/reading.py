"""A run folder of any kind, as the plain record that a report is made from."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rsfast.models.classifier import Classifier
from rsfast.models.metrics import Evaluation
from rsfast.models.model_file import read_model
from rsfast.models.network import Network
from rsfast.reporting.inspection import inspect
from rsfast.reporting.naming import network_name, without_folders
from rsfast.reporting.records import Curve, Inspection, Result, RunRecord, Sweep
from rsfast.reporting.sources import find_test_images, stored_logits
from rsfast.reporting.stopwatch import Stopwatch
from rsfast.runs.finding import MissingError, find_member, find_teacher
from rsfast.runs.folder import CURVES, ENVIRONMENT, SPLIT, Run
from rsfast.runs.record import Record
from rsfast.runtime.files import digest, read_json

TEACHER, TWO_SPEED, USUAL_RECIPE = "teacher", "two-speed", "fast"


def record_of(run: Run, stopwatch: Stopwatch, detailed: bool) -> RunRecord:
    """Unless `detailed`, without the curves and without looking at any image."""
    return _Reader(run, read_model(run.model), stopwatch).record(detailed)


@dataclass
class _Reader:
    run: Run
    model: Classifier
    stopwatch: Stopwatch
    missing: list[str] = field(default_factory=list)

    def record(self, detailed: bool) -> RunRecord:
        record, card = self.run.record, self.model.card
        if not (record.per_class and record.confusion):
            raise KeyError("per_class")
        class_sizes = sorted((name, each["samples"]) for name, each in record.per_class.items())
        return RunRecord(
            title=f"{self.name} on {self.settings['dataset']}",
            protocol=card.protocol,
            test_set=digest([(card.seen if record.folds else card.tested).tolist(), class_sizes]),
            facts=self._facts(),
            evaluation=Evaluation(test=record.test, per_class=record.per_class, confusion=record.confusion),
            result=self._result(self.name, record, self.model.networks),
            relatives=list(self._relatives()),
            stages=[*self._stages(), *self._update_comparison()],
            curves=self._curves() if detailed else {},
            sweep=self._sweep(),
            inspection=self._inspection() if detailed else None,
            missing=self.missing,
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.run.settings()

    @cached_property
    def part_sizes(self) -> dict[str, int]:
        return {part: len(paths) for part, paths in read_json(self.run.path / SPLIT).items()}

    @cached_property
    def name(self) -> str:
        record = self.run.record
        if record.fast:
            return TWO_SPEED + f" {record.version}" * bool(record.earlier_version)
        if record.members:
            return TEACHER
        recipes = [each["name"] for each in self.settings.get("recipes", []) if each["name"] != USUAL_RECIPE]
        name = network_name(self.model.networks[0]) + " student" * bool(record.teacher)
        return name + "".join(f" ({recipe})" for recipe in recipes if recipe != name)

    @cached_property
    def teacher(self) -> tuple[Run, Classifier] | None:
        if not self.run.record.teacher:
            return None
        try:
            run = find_teacher(self.run)
        except MissingError as error:
            self.missing.append(f"{error}, so it has its scores here, but no size, speed or Grad-CAM.")
            return None
        return run, read_model(run.model)

    @cached_property
    def ensemble(self) -> Record:
        """A student's teacher's, and otherwise the run's own."""
        return self.run.record.teacher or self.run.record

    @cached_property
    def members(self) -> list[tuple[str, Record, Sequence[Network]]]:
        """The name, scores and, if it can be told, the network of each of the ensemble's members."""
        reports = self.ensemble.members or [each for each in (self.ensemble.fast, self.ensemble.slow) if each]
        networks = self.teacher[1].networks if self.teacher else self.model.networks
        # A member that is an ensemble itself has added several networks.
        if len(networks) != len(reports) or (self.run.record.teacher and not self.teacher):
            return [(without_folders(each.name or ""), each, ()) for each in reports]
        return [(network_name(net), each, [net]) for each, net in zip(reports, networks, strict=True)]

    @cached_property
    def member_runs(self) -> list[Run | None]:
        own_members = [] if self.run.record.teacher else self.members
        return [find_member(self.run, report) for _, report, _ in own_members]

    def _result(self, name: str, record: Record, networks: Sequence[Network]) -> Result:
        return Result(
            name,
            record.test,
            data_share=self._share(self.part_sizes["train"]),
            training_seconds=record.training_seconds or None,  # 0 for a member that came as a file
            parameters=sum(each.numel() for network in networks for each in network.parameters()) or None,
            images_per_second=self.stopwatch.images_per_second(self.model.card, networks)
            if networks
            else None,
            confusion=record.confusion,
        )

    def _share(self, images: int) -> float:
        return images / sum(self.part_sizes.values())

    def _relatives(self) -> Iterator[Result]:
        if self.teacher:
            yield self._result(TEACHER, self.teacher[0].record, self.teacher[1].networks)
        elif self.run.record.teacher:
            yield self._result(TEACHER, self.ensemble, ())
        for member in self.members if len(self.members) > 1 else []:
            result = replace(self._result(*member), remark="member")
            # One that was not trained for this run has learnt from other data than the run's share.
            yield result if result.training_seconds else replace(result, data_share=None)

    def _stages(self) -> Iterator[Result]:
        for stage in self.run.record.stages:
            title, share = stage.name or "", self._share(stage.images) if stage.images else None
            yield Result(self.name, stage.test, title, share, stage.training_seconds)
            if stage.second_test:
                yield Result(self.name, stage.second_test, f"{title}, second test set")
            if stage.fast and stage.slow:
                for member, (name, _, _) in zip((stage.fast, stage.slow), self.members, strict=True):
                    yield Result(name, member.test, title, share, member.training_seconds)

    def _update_comparison(self) -> Iterator[Result]:
        record = self.run.record
        for images, tests in (record.comparison or {}).items():
            yield Result(self.name, tests["new"], f"{record.version} on {images} test images")
            yield Result(f"version {record.earlier_version}", tests["old"])

    def _curves(self) -> dict[str, Curve]:
        sources: list[tuple[str, Run | None]] = [(self.name, self.run)]
        if self.member_runs:
            sources = [
                (name if len(self.members) > 1 else self.name, run)
                for (name, report, _), run in zip(self.members, self.member_runs, strict=True)
                if report.training_seconds
            ]
        curves = {}
        for name, run in sources:
            if run and (run.path / CURVES).exists():
                with (run.path / CURVES).open(newline="") as file:
                    rows = csv.DictReader(file)
                    curves[name] = [{key: float(cell) for key, cell in row.items() if cell} for row in rows]
            else:
                self.missing.append(f"The run that trained {name} is gone, or its training curves are.")
        return curves

    def _sweep(self) -> Sweep | None:
        rows, alpha = self.ensemble.sweep or [], self.ensemble.alpha
        if len(rows) < 2:
            return None
        part = "test" if self.settings["protocol"] == "paper" else "validation"
        weight_name = f"{'alpha, the ' * bool(alpha)}weight of {self.members[0][0]}"
        return Sweep(weight_name, part, rows, alpha or self.ensemble.weight or 0)

    def _inspection(self) -> Inspection | None:
        try:
            held_out = find_test_images(self.run, self.model, self.stopwatch.runtime.device)
        except MissingError as error:
            self.missing.append(f"{error}, so there is no Grad-CAM, t-SNE or picture of a mistake.")
            return None
        models = {self.name: self.model} | ({TEACHER: self.teacher[1]} if self.teacher else {})
        inspection = inspect(
            models, held_out, stored_logits(self.run, self.model, self.member_runs, held_out)
        )
        if inspection.embedding is None:
            self.missing.append("There is no t-SNE, because too few test images differ in their features.")
        return inspection

    def _first_weights(self) -> str:
        model = self.settings.get("model", "")
        if model.startswith("file:"):
            return "a model file's"
        return "pretrained" if self.settings["pretrained"] and model != "hscnn" else "random"

    def _facts(self) -> dict[str, str]:
        model, card, settings, record = self.model, self.model.card, self.settings, self.run.record
        machine = read_json(self.run.path / ENVIRONMENT)
        networks = (
            network.architecture.name + f" ({weight:.2g})" * (len(model.networks) > 1)
            for network, weight in zip(model.networks, model.weights, strict=True)
        )
        named = settings.get("recipes", [])
        trained = settings.get("epochs") or [each["stage"]["epochs"] for each in named]
        recipes = (
            f"{each['name']}, {epochs}"
            + f" + {each['closing_epochs']}" * bool(each["closing_epochs"])
            + " epochs"
            for each, epochs in zip(named, trained, strict=True)
        )
        facts = {
            "Model": ", ".join(networks),
            "Data": "{} classes, {}x{}x{} {}".format(len(card.classes), *card.shape, card.dtype),
            "Split": ", ".join(f"{size:,} {part}" for part, size in self.part_sizes.items() if size)
            + " images",
            "Share trained on": f"{self._share(self.part_sizes['train']):.1%}",
            "Recipe": "; ".join(recipes),
            "First weights": self._first_weights(),
            "Seed": str(settings.get("seed", "")),
            "Protocol": card.protocol,
            "Unlabelled tiles": f"{record.unlabelled:,}" if record.unlabelled else "",
            "Scores": f"the {record.cross_validated}'s, over {len(record.folds)} folds"
            if record.folds
            else "",
            "Best epoch, kept": str(record.best_epoch or ""),
            "Trained on": f"{machine['hardware']}, {machine['precision']}",
            "Versions": ", ".join(
                f"{name} {machine['versions'][name]}" for name in ("rsfast", "torch", "timm")
            ),
            "Folder": self.run.path.name,
        }
        return {name: value for name, value in facts.items() if value}
