//! `--evaluate` and `--predict`: a saved model on held-out data, with no training.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use timely::worker::Worker;

use super::checks;
use super::opening::open_once_per_process;
use super::plans::{Rows, open_held_out, open_sets};
use super::scoring::{score, score_sets};
use crate::cluster::WorkerContext;
use crate::data::{Fitted, Join, JoinRecord, Pinned, TrainingSchema};
use crate::plan::{DataflowSpec, Plan, Purpose, Settings};
use crate::run::api::{Flags, Report, Trainer};
use crate::run::directory::{self, RunDirectory};
use crate::run::output::{PredictionFiles, describe_evaluation, one_line, write_result};
use crate::{Error, Result, Source};

/// What process 0 has found on its disk.
struct Prepared {
    model: PathBuf,
    fitted: Arc<Fitted>,
    schema: TrainingSchema,
    /// How the run has read its training data, and the first id and the fingerprint of each file.
    reading: Option<Pinned>,
    files: Vec<(u64, String)>,
    warnings: Vec<String>,
    predictions: Mutex<Option<PredictionFiles>>,
    directory: Option<RunDirectory>,
}

pub(super) fn run(trainer: Trainer, flags: &Flags) -> Result<Report> {
    let cluster = &flags.cluster;
    let purpose =
        if flags.evaluate { Purpose::Evaluate } else { Purpose::Predict { keys: flags.keys.clone() } };
    let topology = cluster.topology()?;
    let prepared = check_flags(&trainer, flags)
        .and_then(|()| if topology.process == 0 { prepare(&trainer, flags).map(Some) } else { Ok(None) })
        .map_err(|error| cluster.abandon(error))?;
    let reports = cluster.execute(move |worker| work(worker, &trainer, &purpose, prepared.as_ref()))?;
    Ok(reports.into_iter().next().expect("a process has a worker"))
}

fn work(
    worker: &mut Worker,
    trainer: &Trainer,
    purpose: &Purpose,
    prepared: Option<&Prepared>,
) -> Result<Report> {
    let WorkerContext { group, warnings: raised, .. } = WorkerContext::of(worker);
    if group.topology.process == 0 || trainer.quiet {
        raised.hold();
    }
    checks::processes_agree(trainer, purpose, &group)?;
    let inherited = group.broadcast(|| {
        Ok(prepared
            .map(|one| (one.fitted.clone(), one.schema.clone(), one.reading.clone()))
            .unwrap_or_default())
    })?;
    let (mut fitted, schema, reading) = Arc::unwrap_or_clone(inherited);
    let training_schema = TrainingSchema { classes: fitted.classes.values().next_back().cloned(), ..schema };
    let (mut plan, sets) =
        open_once_per_process(trainer, &group, || open(trainer, purpose, training_schema, reading))?;
    if !fitted.labels.is_empty() {
        // An imported model goes by the names of labels, so it must know how these rows have numbered theirs.
        checks::same_class_folders(&plan, sets.iter().map(|(_, set)| set))?;
        Arc::make_mut(&mut fitted).classes =
            plan.manifest.classes().map(|classes| (0, classes)).into_iter().collect();
    }
    let mut changes = prepared.map(|one| one.warnings.clone()).unwrap_or_default();
    if let (Some(prepared), None) = (prepared, held_out(trainer)) {
        changes.extend(check_split_files(&prepared.files, &plan)?);
    }
    plan.settings.init_weights = prepared.map(|one| one.model.clone());
    plan.settings.conversion = trainer.settings().conversion.clone();
    plan.settings.takes_whole_model = trainer.settings().init_weights.is_none();

    let say = |text: String| {
        if group.rank == 0 && !trainer.quiet {
            let _ = writeln!(std::io::stderr(), "{}", one_line(&text));
        }
    };
    let mut warnings = [checks::topology_warnings(group.topology), plan.warnings(), changes].concat();
    warnings.iter().for_each(|warning| say(format!("warning: {warning}")));

    let files = match prepared {
        Some(prepared) if group.rank == 0 => prepared.predictions.lock().unwrap().take(),
        _ => None,
    };
    let spec = |plan: &Plan| DataflowSpec::new(plan.clone(), purpose.clone(), Arc::clone(&fitted));
    let (evaluation, weights) = score(worker, trainer, trainer.phases.len() - 1, spec(&plan), files)?;
    let on_set = |set: &Plan| DataflowSpec { weights: Some(weights.clone()), ..spec(set) };
    let evaluation = score_sets(worker, trainer, (evaluation, &plan), &sets, on_set)?;
    if group.rank == 0 {
        for warning in raised.take().into_iter().chain(evaluation.warnings()) {
            say(format!("warning: {warning}"));
            warnings.push(warning);
        }
    }
    let mut evaluations = Vec::new();
    if *purpose == Purpose::Evaluate {
        if let (0, Some(Prepared { directory: Some(directory), model, .. })) = (group.rank, prepared) {
            write_result(directory, &evaluation, &plan, model)?;
        }
        describe_evaluation("evaluation", &evaluation).into_iter().for_each(say);
        evaluations.push(evaluation);
    } else {
        say(format!("wrote {} predictions", evaluation.predictions));
        let takes_all = plan.settings.validation_split.is_none() && evaluation.unscored_rows == 0;
        if takes_all
            && (plan.manifest.may_drop_rows() || trainer.last().pipeline.joins().next().is_some())
            && evaluation.predictions < plan.rows()
            && group.rank == 0
        {
            warnings.push(format!(
                "the data has {} rows, so match the predictions to them by sample_id or --keys",
                plan.rows()
            ));
            say(format!("warning: {}", warnings[warnings.len() - 1]));
        }
    }
    Ok(Report { epochs: Vec::new(), evaluations, weights, warnings, steps: 0 })
}

/// Opens the data to run the model on. An evaluation also has the named sets, unless it is on test data.
fn open(
    trainer: &Trainer,
    purpose: &Purpose,
    training_schema: TrainingSchema,
    reading: Option<Pinned>,
) -> Result<(Plan, Vec<(String, Plan)>)> {
    let phase = trainer.last();
    let has_sets = *purpose == Purpose::Evaluate && phase.test.is_none();
    let sets = if has_sets { open_sets(phase, &training_schema)? } else { Vec::new() };
    let plan = match sets.first() {
        Some((_, first)) if phase.held_out.is_none() && trainer.settings().validation_split.is_none() => {
            first.clone()
        }
        _ => open_held_out(
            phase,
            held_out(trainer).map_or(Rows::Split(reading), Rows::Of),
            purpose,
            training_schema,
        )?,
    };
    Ok((plan, sets))
}

/// Returns `None` if the rows are to come from the validation split.
fn held_out(trainer: &Trainer) -> Option<&Source> {
    let phase = trainer.last();
    let first_set = phase.sets.first().filter(|_| trainer.settings().validation_split.is_none());
    phase.test.as_ref().or(phase.held_out.as_ref()).or(first_set.map(|(_, source)| source))
}

fn check_flags(trainer: &Trainer, flags: &Flags) -> Result<()> {
    if !flags.eval.is_empty() && !flags.test.is_empty() {
        return Err(Error::settings("without training there is one set of rows; give --eval or --test"));
    }
    trainer.last().check_sets()?;
    let split = trainer.settings().validation_split.map(|_| &trainer.last().pipeline.source);
    let nothing = || Error::settings("there are no rows to run the model on; give --eval");
    held_out(trainer).or(split).ok_or_else(nothing)?.check()
}

fn prepare(trainer: &Trainer, flags: &Flags) -> Result<Prepared> {
    let predicts = !flags.evaluate;
    let model = find_model(trainer, predicts)?;
    let run = directory::run_of(&model);
    if let (Some((folder, run_json)), None) = (&run, held_out(trainer)) {
        check_split(folder, run_json, trainer.settings())?;
    }
    if let Some(out) = trainer.out.as_ref().filter(|out| out.join(directory::UNFINISHED).exists()) {
        return Err(Error::settings(format!(
            "the run in {out:?} has not ended; finish it with --resume, or give a checkpoint's \
             weights.safetensors as --init-weights and another --out"
        )));
    }
    let fitted = Arc::new(Fitted::load(&model)?);
    let directory = trainer.out.as_deref().map(|out| RunDirectory::lock(out, Duration::ZERO)).transpose()?;
    let predictions = match &directory {
        Some(out) if predicts => {
            Some(PredictionFiles::create(out, trainer.reshape.clone(), flags.replace_predictions)?)
        }
        _ => None,
    };
    let identity =
        |file: &Value| Some((file["first_sample_id"].as_u64()?, file["fingerprint"].as_str()?.to_owned()));
    let earlier_classes = if run.is_some() { fitted.sorted_labels() } else { Vec::new() };
    let run_json = run.map(|(_, run_json)| run_json).unwrap_or_default();
    let mut warnings =
        [warnings_about_settings(&run_json, trainer.settings()), changed_tables(&run_json, trainer)].concat();
    let averages = model.with_file_name(directory::AVERAGES);
    if averages != model && averages.exists() {
        warnings.push(format!("this takes the run's model, not its moving average; for that, give {averages:?} as --init-weights"));
    }
    Ok(Prepared {
        warnings,
        schema: TrainingSchema { earlier_classes, ..directory::training_schema_in(&run_json) },
        reading: run_json
            .get("manifest")
            .map(|manifest| Pinned::deserialize(&manifest["reading"]).unwrap_or_default()),
        files: run_json["manifest"]["files"].as_array().into_iter().flatten().filter_map(identity).collect(),
        model,
        fitted,
        predictions: Mutex::new(predictions),
        directory,
    })
}

fn find_model(trainer: &Trainer, predicts: bool) -> Result<PathBuf> {
    let saved = trainer.out.as_ref().map(|out| out.join(directory::MODEL));
    match (&trainer.settings().init_weights, saved) {
        (Some(_), Some(saved)) if saved.exists() => Err(Error::settings(
            "--out holds a model of its own; leave out --init-weights, or choose another --out",
        )),
        (Some(given), saved) if saved.is_some() || !predicts => Ok(given.clone()),
        (None, Some(saved)) => Ok(saved),
        _ => Err(Error::settings("give --out, the run directory that holds the model and takes the results")),
    }
}

/// Another seed or fraction would hold out rows that the run has trained on.
fn check_split(out: &Path, run_json: &Value, settings: &Settings) -> Result<()> {
    let Some(fraction) = settings.validation_split else { return Ok(()) };
    let seed = &run_json["settings"]["seed"];
    let trained = &run_json["settings"]["validation_split"];
    match trained.as_f64() {
        Some(trained) if trained == fraction && *seed == settings.seed => Ok(()),
        Some(_) => Err(Error::settings(format!(
            "this split holds rows that {out:?} was trained on; give --seed {seed} --validation-split {trained}, or --eval"
        ))),
        None => Err(Error::settings(format!("{out:?} was trained with no validation split; give --eval"))),
    }
}

/// The split goes by the rows' ids, so a file must not have moved to other ids. Returns a warning if no file is one of
/// the run's, as when a program gets no `--train` and takes its built-in data.
fn check_split_files(trained: &[(u64, String)], plan: &Plan) -> Result<Option<String>> {
    let prints: HashSet<_> = trained.iter().map(|(_, fingerprint)| fingerprint).collect();
    let places: HashSet<_> = trained.iter().map(|(id, fingerprint)| (*id, fingerprint)).collect();
    let mut is_other_data = !prints.is_empty();
    for file in plan.manifest.records().filter(|file| prints.contains(&file.fingerprint)) {
        if !places.contains(&(file.first_sample_id, &file.fingerprint)) {
            return Err(Error::data(format!(
                "the rows of {:?} have other ids than in training, so this split would hold rows that were trained; give the run's own files, or --eval",
                file.path
            )));
        }
        is_other_data = false;
    }
    Ok(is_other_data.then(|| {
        "this split is of other data than the run's; give the run's own --train, or --eval".to_owned()
    }))
}

/// Returns a warning for each of the program's own settings that differs from training's, for tables that may not fit,
/// and for flags that have no effect here.
fn warnings_about_settings(run_json: &Value, settings: &Settings) -> Vec<String> {
    let unsharded = (run_json["settings"]["shard_tables"] == true && !settings.shard_tables)
        .then(|| "the tables were sharded in training, and each process now takes them whole; if they do not fit, give --shard-tables".to_owned());
    let ignored = (!settings.new_weights.is_empty())
        .then(|| "--new-weights is ignored, since nothing would train those weights".to_owned());
    checks::changed_settings(run_json, settings, "training").chain(unsharded).chain(ignored).collect()
}

/// Returns a warning for each joined table that is not as it was in training. The dataflow reports one that does not open.
fn changed_tables(run_json: &Value, trainer: &Trainer) -> Vec<String> {
    let trained = Vec::<JoinRecord>::deserialize(&run_json["joins"]).unwrap_or_default();
    let change = |join: &Join| {
        let before = trained.iter().find(|record| record.settings == join.describe())?;
        let change = before.change_to(&JoinRecord::new(join, &join.open().ok()?))?;
        Some(format!("the table joined on {:?} is not that of training: {change}", join.on))
    };
    trainer.last().pipeline.joins().filter_map(change).collect()
}
