"""Training from start to finish."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hsvt_deploy.errors import InputError
from hsvt_deploy.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.options import gather_options
from hsvt_deploy.progress import console
from hsvt_deploy.training.cluster import Cluster, join_cluster
from hsvt_deploy.training.data import TrainingData, survey
from hsvt_deploy.training.distillation import Teacher
from hsvt_deploy.training.learner import Learner
from hsvt_deploy.training.loading import load_batches
from hsvt_deploy.training.monitor import Monitor
from hsvt_deploy.training.options import TrainOptions
from hsvt_deploy.training.run_folder import RunFolder
from hsvt_deploy.training.validation import validate
from hsvt_deploy.training.warm_start import Donor, Transfer


@dataclass(frozen=True)
class TrainingResult:
    best: Path
    """The checkpoint with the highest validation mAP or, without validation, the last."""
    step: int
    map: float | None
    map50: float | None


def train(data: str | Path, config: str | Path | None = None, **options: Any) -> TrainingResult:
    """Train on the `train` split of the dataset `data`, validating on its `val`, into the folder `out`.

    `options` are the fields of `TrainOptions`, over those in the TOML file `config`. Under
    torchrun, every process calls this.
    """
    asked = gather_options(TrainOptions, config, options)
    with join_cluster(asked.device) as cluster:
        return _train(Path(data), asked, cluster)


def _train(data: Path, asked: TrainOptions, cluster: Cluster, surveyed: TrainingData | None = None) -> TrainingResult:
    folder = RunFolder(asked.out)
    settings = cluster.on_leader(lambda: folder.settle_options(asked))
    donor = Donor.read(settings.init) if settings.init and not (settings.resume and folder.can_resume) else None
    if donor:
        settings = gather_options(TrainOptions, None, donor.architecture | settings.model_dump(exclude_unset=True))
    dataset = surveyed or cluster.on_leader(lambda: survey(data, settings, donor.spec if donor else None))
    settings = settings.model_copy(update=dataset.settled_options())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        model = HsVT(settings.architecture(), len(dataset.spec.classes))
    transfer = donor.give(model, dataset.spec.classes) if donor else None
    learner = Learner(model, settings, cluster)
    if settings.resume and (snapshot := cluster.on_leader(lambda: folder.load_snapshot(dataset))):
        learner.restore(snapshot)
    if settings.teacher and not learner.teacher:
        learner.teacher = Teacher.read(settings.teacher, dataset.spec, cluster.device)
    cluster.on_leader(lambda: folder.begin(settings, dataset, transfer))
    try:
        if settings.teacher_steps and not learner.teacher:
            learner.teacher = _trained_teacher(data, settings.for_teacher(folder.teacher.path), dataset, cluster)
        if learner.teacher and not learner.step and not donor:
            learner.teacher.endow(model)
        _Loop(learner, dataset, settings, folder, cluster).run(transfer)
    except InputError:
        if cluster.leads:
            folder.remove_if_unsaved()
        raise
    record = cluster.on_leader(lambda: load_checkpoint(folder.best).training)
    return TrainingResult(folder.best, record["step"], record.get("map"), record.get("map50"))


def _trained_teacher(data: Path, options: TrainOptions, dataset: TrainingData, cluster: Cluster) -> Teacher:
    if cluster.leads:
        console.print(f"First the teacher, for {options.steps:,} steps, in {options.out}.")
    best = _train(data, options, cluster, dataset).best
    # Processes on other machines may not see the leader's folder.
    snapshot = cluster.on_leader(lambda: Teacher.read(best, dataset.spec, torch.device("cpu")).snapshot())
    return Teacher.restored(snapshot, cluster.device)


@dataclass
class _Loop:
    learner: Learner
    data: TrainingData
    options: TrainOptions
    folder: RunFolder
    cluster: Cluster
    monitor: Monitor | None = None

    def run(self, transfer: Transfer | None) -> None:
        if not self.cluster.leads:
            return self._take_steps()
        self._announce(transfer)
        with Monitor(self.folder.tensorboard, self.learner, self.data.spec, self.options) as self.monitor:
            self._take_steps()

    def _take_steps(self) -> None:
        learner, options, cluster = self.learner, self.options, self.cluster
        validate_every = options.validate_every or max(options.steps // 5, 100)
        # A kill may have come between a save and the validation that follows it.
        if learner.step and (learner.step % validate_every == 0 or learner.step == options.steps):
            self._validate()
        for batch in load_batches(self.data, options, learner.step, cluster.rank, cluster.world):
            losses = learner.learn(batch)
            if self.monitor:
                self.monitor.stepped(losses)
            validates = learner.step % validate_every == 0 or learner.step == options.steps
            if validates or learner.step % options.save_every == 0:
                snapshot = learner.snapshot()
                if cluster.leads:
                    self.folder.save_snapshot(snapshot)
            if validates:
                self._validate()

    def _validate(self) -> None:
        self.cluster.share_buffers(self.learner.averaged)
        with self.learner.as_deployed(self.learner.averaged):
            self._score_and_save()

    def _score_and_save(self) -> None:
        model, spec, folder = self.learner.averaged, self.data.spec, self.folder
        score, samples = validate(model, self.data.val, spec, self.options.protocol, self.cluster)
        if self.monitor is None:
            return
        record: dict[str, Any] = {"step": self.learner.step, "protocol": self.options.protocol}
        checkpoint = Checkpoint(
            model, spec, record | (score.model_dump(include={"map", "map50", "frames"}) if score else {})
        )
        is_best = not score or not folder.best.exists() or score.map >= load_checkpoint(folder.best).training["map"]
        for path in (folder.last, folder.best) if is_best else (folder.last,):
            save_checkpoint(checkpoint, path)
        if score:
            self.monitor.validated(score, samples, is_best)

    def _announce(self, transfer: Transfer | None) -> None:
        spec, labelled = self.data.spec, sum(len(recording.labelled) for recording in self.data.train)
        console.print(
            f"HsVT-{self.options.size} on {labelled:,} labelled frames of {len(self.data.train):,} recordings: "
            f"{spec.sensor}, {spec.window_us / 1000:g} ms windows, classes {', '.join(spec.classes)}; "
            f"{self.learner.precision} on {self.cluster.world} x {self.cluster.device.type}"
        )
        if not self.data.val:
            console.print("There is no val split, so the best checkpoint is simply the last.")
        if transfer:
            console.print(
                f"From {self.options.init}: {len(transfer.taken)} tensors taken, {len(transfer.started_afresh)} start "
                f"afresh, {len(transfer.not_used)} not used; {self.folder.transfer} lists them."
            )
        if self.learner.step:
            console.print(f"Resuming after step {self.learner.step}.")
