"""A pipeline on this machine's data and the user's budget."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rsfast.benchmarks import inference
from rsfast.data.catalogue import CATALOGUE
from rsfast.data.dataset import Dataset, list_datasets, open_dataset
from rsfast.experiments import variants
from rsfast.experiments.cost import plan, seconds_per_image
from rsfast.experiments.jobs import Ensemble, Job, Training
from rsfast.experiments.pipeline import Column, Pipeline, Row
from rsfast.recipes.overrides import Overrides
from rsfast.recipes.setup import Setup
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import digest, home, read_json, write_json
from rsfast.runtime.ranks import Ranks


@dataclass(frozen=True)
class Experiment:
    pipeline: Pipeline
    setup_fields: dict[str, Any]  # those that the user gave, and the runtime
    overrides: Overrides
    data: Dataset | None = None
    seeds: int | None = None
    row_words: Sequence[str] = ()
    images: int = inference.TABLE_IMAGES  # to time
    _setups: dict[tuple[str, int], Setup] = field(default_factory=dict)

    @cached_property
    def rows(self) -> list[Row]:
        rows, words = self.pipeline.rows, [word.lower() for word in self.row_words or [""]]
        if unmatched := [word for word in words if not any(word in row.name.lower() for row in rows)]:
            raise RsfastError(
                f"No row's name contains '{unmatched[0]}'. They are: {'; '.join(row.name for row in rows)}."
            )
        return [row for row in rows if any(word in row.name.lower() for word in words)]

    @cached_property
    def columns(self) -> list[Column]:
        """The paper's, narrowed to the user's dataset and ratio; or else one column of the user's own."""
        own, ratio = self.pipeline.columns, self.setup_fields.get("train_ratio")
        if all(row.command == "bench" for row in self.rows):
            return own
        own = [each for each in own if any(map(each.has, self.rows))]
        if not own[0].data:
            name = open_dataset(self.data).name
            return [replace(each, data=name, train_ratio=ratio or each.train_ratio) for each in own]
        on_data = [each for each in own if self.data is None or each.data == self.data.name]
        if self.data and not on_data and own[0].labels_per_class:
            return [
                replace(
                    own[0], data=self.data.name, train_ratio=ratio or own[0].train_ratio, title="", rows=[]
                )
            ]
        if self.data and not on_data:
            return [Column(self.data.name, ratio)]
        at_ratio = [each for each in on_data if ratio in (None, each.train_ratio)]
        columns = at_ratio or list(
            {each.data: replace(each, train_ratio=ratio, title="") for each in on_data}.values()
        )
        if self.data is None and (missing := sorted({each.data for each in columns} - {*list_datasets()})):
            raise RsfastError(
                f"{self.pipeline.name} needs {', '.join(missing)}. Run `rsfast convert NAME` for each, "
                "or point it at one dataset with --data."
            )
        return columns

    @cached_property
    def seed_list(self) -> range:
        first = self.setup_fields.get("seed", 0)
        return range(first, first + (self.seeds or self.pipeline.seeds))

    def plan(self) -> dict[str, Any]:
        trainings = plan(self._trainings())
        untimed = [
            row
            for row in self.rows
            for seed in self.seed_list
            if row.command == "bench" and not self._timing(row, seed).exists()
        ]
        timing = sum(
            self.images * seconds_per_image(row.model, inference.SIDE, self.setup_fields["runtime"])
            for row in untimed
        )
        return {
            "trainings": trainings,
            "timings": len(untimed),
            "seconds": timing + sum(each["seconds"] for each in trainings),
        }

    def spread_over(self, ranks: Ranks) -> None:
        """Each rank does its share of the runs that are lacking, alone. `run` then finds them finished."""
        if ranks.world_size == 1:
            return
        trainings = self._trainings()
        students = [each for each in trainings if each.teacher]
        ensembles = {each.teacher.run_folder.folder: each.teacher for each in students if each.teacher}
        waves: list[Sequence[Training | Ensemble]] = [
            [each for each in trainings if not each.teacher],
            list(ensembles.values()),
            students,
        ]
        for wave in waves:
            for number in ranks.on_rank_zero(_unfinished, wave)[ranks.rank :: ranks.world_size]:
                wave[number].run()
                wave[number].setup.close()
            ranks.all_gather_objects(None)  # the next wave needs all of this one

    def run(self) -> list[dict[str, Any]]:
        figures: dict[tuple[str, str], list[float]] = {}
        for column in self.columns:
            for seed in self.seed_list[: column.most_seeds]:
                for row in filter(column.has, self.rows):
                    figures.setdefault((row.name, column.name), []).append(self._figure(row, column, seed))
                self._setups.clear()  # each holds a loader, and that a copy of the data on the GPU
        return [
            self._cell(row, column, figures[row.name, column.name])
            for row in self.rows
            for column in self.columns
            if column.has(row)
        ]

    def departures(self) -> list[str]:
        """Why the figures do not compare with the paper's."""
        given, overrides = self.setup_fields, self.overrides
        reasons = {
            "another dataset or training ratio": any(
                each not in self.pipeline.columns for each in self.columns
            ),
            "a partial or differently converted dataset": any(
                each.data and not _is_whole(self._dataset(each))
                for each in self.columns
                if each in self.pipeline.columns
            ),
            "another split": "split_lists" in given or "split_seed" in given,
            "other epochs": overrides.epochs is not None,
            "other settings": overrides.batch_size is not None or bool(overrides.set),
            "random first weights": not given.get("pretrained", True),
            "the honest protocol": given.get("protocol") == "honest" != self.pipeline.protocol,
            "fewer seeds": len(self.seed_list) < self.pipeline.seeds,
            "times scaled up from fewer images": self.images < inference.TABLE_IMAGES,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def notes(self) -> list[str]:
        trains = any(row.command != "bench" for row in self.rows)
        count = len(self.seed_list)
        scores = {row.score.rpartition(".")[2] for row in self.rows if row.unit == "%"}
        shares = "Overall accuracy" if scores <= {"oa"} else f"Scores ({', '.join(sorted(scores))})"
        notes = [
            (f"{shares} in per cent; " if trains else "Seconds; ")
            + (f"mean and sample deviation of {count} runs." if count > 1 else "one run.")
        ]
        if fewer := [each for each in self.columns if (each.most_seeds or count) < count]:
            notes.append(f"Fewer runs: {'; '.join(f'{each.name} ({each.most_seeds})' for each in fewer)}.")
        if trains and self.setup_fields.get("protocol", self.pipeline.protocol) == "paper":
            notes.append("Paper protocol: choices are made on the test set.")
        if reasons := self.departures():
            notes.append(f"This does not compare with the paper, because of {', '.join(reasons)}.")
        return notes

    def _trainings(self) -> list[Training]:
        """Each once, though several rows may rest on it, in the order that they run."""
        rows = [row for row in self.rows if row.command != "bench"]
        jobs = (
            self._job(row, column, seed)
            for column in self.columns
            if column.variant != "suggested"  # whose labels are not known before another column has run
            for seed in self.seed_list[: column.most_seeds]
            for row in filter(column.has, rows)
        )
        return list({each.key(): each for job in jobs for each in job.trainings()}.values())

    def _dataset(self, column: Column) -> Dataset:
        return self.data or open_dataset(column.data)

    def _job(self, row: Row, column: Column, seed: int) -> Job:
        overrides = Overrides(set=column.set).then(self.overrides)
        if (column.name, seed) not in self._setups:
            self._setups[column.name, seed] = self._setup(column, seed, overrides)
        return Job(row, self._setups[column.name, seed], overrides)

    def _setup(self, column: Column, seed: int, overrides: Overrides) -> Setup:
        own = {"protocol": self.pipeline.protocol, "split_seed": 0 if self.pipeline.one_split else seed}
        fields: dict[str, Any] = own | self.setup_fields | {"seed": seed}
        fields["train_ratio"] = None if "split_lists" in fields else column.train_ratio
        setup = Setup(self._dataset(column), labels_per_class=column.labels_per_class, **fields)
        match column.variant:
            case "skewed":
                return variants.skewed(setup)
            case "foreign":
                return variants.foreign(setup)
            case "random":
                return variants.with_random_labels(setup)
            case "suggested":
                student = Job(Row("student", "distill", teachers=""), setup, overrides).run()
                return variants.with_suggested_labels(setup, student)
        return setup

    def _figure(self, row: Row, column: Column, seed: int) -> float:
        if row.command != "bench":
            return self._job(row, column, seed).figure()
        if not (path := self._timing(row, seed)).exists():
            write_json(path, inference.table_seconds(row.model, self.images, self.setup_fields["runtime"]))
        return read_json(path)

    def _timing(self, row: Row, repeat: int) -> Path:
        return (
            home()
            / "timings"
            / f"{digest([row.model, repeat, self.images, self.setup_fields['runtime'].describe()])[:16]}.json"
        )

    def _cell(self, row: Row, column: Column, figures: list[float]) -> dict[str, Any]:
        own = self.pipeline.columns
        paper = (
            row.paper[own.index(column)] / (100 if row.unit == "%" else 1)
            if row.paper and column in own
            else None
        )
        return {
            "row": row.name,
            "column": column.name,
            "unit": row.unit,
            "mean": statistics.fmean(figures),
            "deviation": statistics.stdev(figures) if len(figures) > 1 else None,
            "seeds": len(figures),
            "figures": figures,
            "paper": paper,
        }


def _unfinished(runs: Sequence[Training | Ensemble]) -> list[int]:
    return [number for number, each in enumerate(runs) if not each.is_finished()]


def _is_whole(data: Dataset) -> bool:
    if (entry := CATALOGUE.get(data.name)) is None:
        return True
    return (
        len(data) >= entry.images and data.dtype == "uint8" and data.shape[0] == (entry.size or data.shape[0])
    )
